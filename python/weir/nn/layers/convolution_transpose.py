"""Transposed convolutions, with channels last."""

import weir.core as mx
from weir.nn.layers.convolution import _Convolution, _Sizes


class _Transposed(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        dilation: _Sizes = 1,
        output_padding: _Sizes = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, bias)
        self.output_padding = self._per_axis(output_padding)


class ConvTranspose1d(_Transposed):
    """A transposed convolution over inputs shaped `(batch, length, channels)`."""

    _rank = 1

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose1d, x, self.output_padding)


class ConvTranspose2d(_Transposed):
    """A transposed convolution over inputs shaped `(batch, height, width, channels)`."""

    _rank = 2

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose2d, x, self.output_padding)


class ConvTranspose3d(_Transposed):
    """A transposed convolution over inputs shaped `(batch, depth, height, width, channels)`."""

    _rank = 3

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose3d, x, self.output_padding)

"""Convolutions, with channels last."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import weir.core as mx
from weir.nn.layers.base import Module

_Sizes = int | tuple[Any, ...]


class _Convolution(Module):
    """Holds a weight shaped `(out_channels, *kernel, in_channels / groups)`, and maybe a bias."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes,
        padding: _Sizes,
        dilation: _Sizes,
        bias: bool,
        groups: int = 1,
    ) -> None:
        super().__init__()
        if in_channels % groups:
            raise ValueError(
                f"[{type(self).__name__}] The input channels ({in_channels}) must be divisible "
                f"by the number of groups ({groups})."
            )
        kernel = (kernel_size,) * self._rank if isinstance(kernel_size, int) else kernel_size
        shape = (out_channels, *kernel, in_channels // groups)
        bound = math.sqrt(1 / math.prod(shape[1:]))
        self.weight = mx.random.uniform(-bound, bound, shape)
        if bias:
            self.bias = mx.zeros((out_channels,))
        self.padding = self._per_axis(padding)
        self.stride = self._per_axis(stride)
        self.dilation: Any = dilation

    def _per_axis(self, size: _Sizes) -> Any:
        """A setting as the op takes it: a number for one axis, and a tuple for more."""
        return (size,) * self._rank if isinstance(size, int) and self._rank > 1 else size

    def _extra_repr(self) -> str:
        outputs, *kernel, inputs = self.weight.shape
        names = ("stride", "padding", "dilation", "output_padding", "groups")
        options = "".join(f"{key}={getattr(self, key)}, " for key in names if hasattr(self, key))
        return (
            f"{inputs * getattr(self, 'groups', 1)}, {outputs}, "
            f"kernel_size={kernel[0] if len(kernel) == 1 else tuple(kernel)}, "
            f"{options}bias={'bias' in self}"
        )

    def _convolve(self, op: Callable[..., mx.array], x: mx.array, *options: Any) -> mx.array:
        y = op(x, self["weight"], self.stride, self.padding, self.dilation, *options)
        return y + self["bias"] if "bias" in self else y


class _Grouped(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, bias, groups
        )
        self.groups = groups


class Conv1d(_Grouped):
    """A convolution over inputs shaped `(batch, length, channels)`."""

    _rank = 1

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv1d, x, self.groups)


class Conv2d(_Grouped):
    """A convolution over inputs shaped `(batch, height, width, channels)`."""

    _rank = 2

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv2d, x, self.groups)


class Conv3d(_Convolution):
    """A convolution over inputs shaped `(batch, depth, height, width, channels)`."""

    _rank = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        dilation: _Sizes = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, bias)

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv3d, x)

"""Layers that standardize their input. Features are on the last axis."""

from typing import Any, Self

import weir.core as mx
from weir._native import _channel_norm
from weir.nn._precision import HALF, narrow, widen
from weir.nn._undo import changing
from weir.nn.layers.base import Module


class _Norm(Module):
    def __init__(self, dims: int, eps: float, weight: bool, bias: bool) -> None:
        super().__init__()
        if eps <= 0:
            raise ValueError(f"[{type(self).__name__}] 'eps' must be positive but got {eps}.")
        self.eps = eps
        if weight:
            self.weight = mx.ones((dims,))
        if bias:
            self.bias = mx.zeros((dims,))

    def _standardize(
        self, x: mx.array, axes: int, channels: int = 1, interleaved: bool = False
    ) -> list[mx.array]:
        """The layer's result, and then the statistics that `_channel_norm` gives.

        They are taken over the last `axes` before the channels', and over groups of `channels`.
        """
        if not x.size:
            return [self._affine(widen(x), x)]
        weight, bias = (self.weight, self.bias) if "weight" in self else (None, None)
        return _channel_norm(x, weight, bias, self.eps, axes, channels, interleaved)

    def _affine(self, y: mx.array, x: mx.array) -> mx.array:
        """Scale and shift `y`, which was computed wide from `x`, and round it once."""
        if "weight" not in self:
            return narrow(y, x)
        weight, bias = self.weight, self.bias
        y, dtype = weight * y + bias, mx.result_type(x, weight, bias)
        return y.astype(dtype) if dtype in HALF else y


class LayerNorm(_Norm):
    """Standardize the last axis, then scale and shift it if `affine`."""

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__(dims, eps, affine, affine and bias)
        self.dims = dims

    def _extra_repr(self) -> str:
        return f"{self.dims}, eps={self.eps}, affine={'weight' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self.get("weight"), self.get("bias"), self.eps)


class RMSNorm(_Norm):
    """Divide the last axis by its root mean square, then scale it."""

    def __init__(self, dims: int, eps: float = 1e-5) -> None:
        super().__init__(dims, eps, weight=True, bias=False)

    def _extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self["weight"], self.eps)


class InstanceNorm(_Norm):
    """Standardize each channel of each example over its spatial axes."""

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(dims, eps, affine, affine)
        self.dims = dims

    def _extra_repr(self) -> str:
        return f"{self.dims}, eps={self.eps}, affine={'weight' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 3:
            raise ValueError(f"[InstanceNorm] Expected (batch, ..., channels), not {x.shape}.")
        return self._standardize(x, x.ndim - 2)[0]


class GroupNorm(_Norm):
    """Standardize each group of channels of each example, over the spatial axes too.

    Channel `i` is in group `i % num_groups`. With `pytorch_compatible`, neighbours share a group.
    """

    def __init__(
        self,
        num_groups: int,
        dims: int,
        eps: float = 1e-5,
        affine: bool = True,
        pytorch_compatible: bool = False,
    ) -> None:
        if num_groups <= 0 or dims <= 0 or dims % num_groups:
            raise ValueError(f"[GroupNorm] Cannot split {dims} features into {num_groups} groups.")
        super().__init__(dims, eps, affine, affine)
        if affine:
            # MLX lists this layer's bias first, and programs pair flattened trees by position.
            self.weight = self.pop("weight")
        self.num_groups = num_groups
        self.dims = dims
        self.pytorch_compatible = pytorch_compatible

    def _extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.dims}, eps={self.eps}, affine={'weight' in self}, "
            f"pytorch_compatible={self.pytorch_compatible}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        groups = self.num_groups
        if x.ndim < 2 or x.shape[-1] % groups:
            raise ValueError(f"[GroupNorm] Cannot split shape {x.shape} into {groups} groups.")
        size = x.shape[-1] // groups
        return self._standardize(x, x.ndim - 2, size, not self.pytorch_compatible)[0]


class BatchNorm(_Norm):
    """Standardize each channel over the batch and the spatial axes.

    With `track_running_stats`, training keeps moving averages of the mean and the unbiased
    variance, which stand in for the batch's own outside training. Training keeps them in
    float32 at least: in 16 bits they would overflow, or stop moving.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, affine)
        self.num_features = num_features
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        if track_running_stats:
            self.running_mean = mx.zeros((num_features,))
            self.running_var = mx.ones((num_features,))
            self._freeze_statistics()

    def _freeze_statistics(self) -> Self:
        return self.freeze(keys=["running_mean", "running_var"], recurse=False)

    def unfreeze(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Module.unfreeze`, but the running statistics stay frozen."""
        return super().unfreeze(*args, **kwargs)._freeze_statistics()

    def _extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={'weight' in self}, track_running_stats={self.track_running_stats}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        if not 2 <= x.ndim <= 4:
            raise ValueError(f"[BatchNorm] Expected 2, 3 or 4 dimensions, not shape {x.shape}.")
        if self.track_running_stats and not self._training:
            mean, variance = widen(self.running_mean), widen(self.running_var)
            return self._affine((widen(x) - mean) * mx.rsqrt(variance + self.eps), x)
        y, *statistics = self._standardize(x, x.ndim - 1)
        if self._training and statistics:
            self._track(statistics, x.size // x.shape[-1])
        return y

    def _track(self, statistics: list[mx.array], count: int) -> None:
        if count == 1:
            raise ValueError("[BatchNorm] Training needs more than one value for each channel.")
        if self.track_running_stats:
            # As constants, the statistics can be undone inside a transform too.
            mean, variance, scale = (mx.stop_gradient(each).flatten() for each in statistics)
            rate, unbiased = self.momentum, variance / scale / scale * (count / (count - 1))
            with changing(self):
                self.running_mean = (1 - rate) * widen(self.running_mean) + rate * mean
                self.running_var = (1 - rate) * widen(self.running_var) + rate * unbiased

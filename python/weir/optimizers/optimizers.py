"""The update rules. A learning rate is a number, or a schedule of the step.

For 16-bit parameters the state is float32, and so is a step until its result is rounded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import weir.core as mx
from weir import _portable
from weir._native import _Composite
from weir.nn._clipping import clip_by_norm
from weir.nn._precision import HALF, WIDE, wide_dtype, widen

# MLX's programs, and stored pickles, find the base classes in this module too.
from weir.optimizers.base import MultiOptimizer as MultiOptimizer
from weir.optimizers.base import Optimizer as Optimizer
from weir.optimizers.base import _Rate, _State
from weir.utils import tree_flatten

_Self = TypeVar("_Self", bound=Optimizer)
_Rule = Callable[[_Self, mx.array, mx.array, _State], mx.array]
#: A smaller `eps` would vanish in float32.
_LEAST_EPS = 1e-37


def _in_wide_dtype(rule: _Rule[_Self]) -> _Rule[_Self]:
    """Give `apply_single` a widened gradient and parameter, and round its result."""

    @functools.wraps(rule)
    def apply(self: _Self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        if gradient.dtype in WIDE and parameter.dtype in WIDE:
            return rule(self, gradient, parameter, state)
        dtype = mx.result_type(gradient, parameter)
        new = rule(self, widen(gradient), widen(parameter), state)
        return new.astype(dtype) if dtype in HALF else new

    return apply


def _zeros(
    optimizer: Optimizer, parameter: mx.array, shape: Sequence[int] | None = None
) -> mx.array:
    """New state. Rules widen the state that they read too, since a saved one may have 16 bits."""
    # A subclass's own rule may not round its result, and then wide state would widen parameters.
    rounds = hasattr(optimizer.apply_single, "__wrapped__")
    dtype = wide_dtype(parameter.dtype) if rounds else parameter.dtype
    return mx.zeros(parameter.shape if shape is None else shape, dtype)


def _squarable(gradient: mx.array) -> mx.array:
    """Limit a finite gradient so that its square fits, for rules that ignore its scale."""
    return gradient if gradient.dtype == mx.complex64 else _limited(gradient)


# A step records these for every parameter, so each is one node to the host.
@_Composite
def _limited(gradient: mx.array) -> mx.array:
    limit = 2.0 ** (500 if gradient.dtype == mx.float64 else 60)
    return mx.where(mx.isinf(gradient), gradient, mx.clip(gradient, -limit, limit))


def _squared(x: mx.array) -> mx.array:
    """The squared magnitude."""
    return x * mx.conjugate(x) if x.dtype == mx.complex64 else mx.square(x)


@_Composite
def _blend(keep: Any, old: mx.array, new: mx.array) -> mx.array:
    blend: mx.array = keep * widen(old) + (1 - keep) * new
    return blend


@_Composite
def _descend(
    parameter: mx.array,
    rate: mx.array,
    direction: mx.array,
    squares: mx.array,
    correction: mx.array | None,
    eps: float,
) -> mx.array:
    """A step that is divided by the root of `squares`, times a `correction`."""
    size = mx.sqrt(squares) if correction is None else mx.sqrt(squares) * correction
    return parameter - _normalized(rate * direction, size, eps)


def _normalized(step: mx.array, size: mx.array, eps: float) -> mx.array:
    """`step / (size + eps)`. Without an `eps`, a gradient that was always 0 makes no step."""
    size = size + eps
    return step / (size if eps >= _LEAST_EPS else mx.where(size == 0, math.inf, size))


class SGD(Optimizer):
    """Gradient descent, with `v = momentum * v + (1 - dampening) * gradient` as its direction."""

    def __init__(
        self,
        learning_rate: _Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__()
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("[SGD] Nesterov momentum requires a momentum and zero dampening.")
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.dampening = dampening
        self.nesterov = nesterov

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _zeros(self, parameter)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        direction = gradient
        if self.momentum > 0:
            push = (1 - self.dampening) * gradient if self.dampening > 0 else gradient
            state["v"] = velocity = self.momentum * widen(state["v"]) + push
            direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return parameter - self._rate(gradient) * direction


def _average(state: _State, name: str, keep: Any, value: mx.array) -> mx.array:
    """Move the average `state[name]` toward `value`, keeping the share `keep` of the old one."""
    state[name] = average = _blend(keep, state[name], value)
    return average


class RMSprop(Optimizer):
    """Divide each gradient by the root of a moving average of its square."""

    def __init__(self, learning_rate: _Rate, alpha: float = 0.99, eps: float = 1e-8) -> None:
        super().__init__()
        self._require(alpha >= 0, "alpha must be at least 0", alpha)
        self._require(eps > 0, "eps must be positive", eps)
        self._maybe_schedule("learning_rate", learning_rate)
        self.alpha = alpha
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _zeros(self, parameter)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        gradient = _squarable(gradient)
        v = _average(state, "v", self.alpha, _squared(gradient))
        return _descend(parameter, self._rate(gradient), gradient, v, None, self.eps)


class Adagrad(Optimizer):
    """Divide each gradient by the root of the sum of its squares so far."""

    def __init__(self, learning_rate: _Rate, eps: float = 1e-8) -> None:
        super().__init__()
        self._require(eps > 0, "eps must be positive", eps)
        self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _zeros(self, parameter)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        gradient = _squarable(gradient)
        state["v"] = v = widen(state["v"]) + _squared(gradient)
        return _descend(parameter, self._rate(gradient), gradient, v, None, self.eps)


class AdaDelta(Optimizer):
    """Scale each gradient by the ratio of the recent sizes of steps and of gradients."""

    def __init__(self, learning_rate: _Rate, rho: float = 0.9, eps: float = 1e-6) -> None:
        super().__init__()
        self._require(rho >= 0, "rho must be at least 0", rho)
        self._require(eps > 0, "eps must be positive", eps)
        self._maybe_schedule("learning_rate", learning_rate)
        self.rho = rho
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state.update(v=_zeros(self, parameter), u=_zeros(self, parameter))

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        gradient = _squarable(gradient)
        v = _average(state, "v", self.rho, _squared(gradient))
        delta = mx.sqrt(widen(state["u"]) + self.eps) / mx.sqrt(v + self.eps) * gradient
        _average(state, "u", self.rho, _squared(delta))
        return parameter - self._rate(gradient) * delta


def _filled(beta: float, step: mx.array) -> mx.array:
    """`1 - beta**step`, which stays accurate for a `beta` near 1."""
    return -mx.expm1(step * (_portable.log(beta) if beta else -math.inf))


def _bias_corrections(
    rate: mx.array, step: mx.array, beta1: float, beta2: float, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    step = step.astype(mx.float64 if dtype == mx.float64 else mx.float32)
    return rate.astype(dtype) / _filled(beta1, step), mx.rsqrt(_filled(beta2, step))


def _decay_factor(rate: mx.array, _: mx.array, weight_decay: float, dtype: mx.Dtype) -> mx.array:
    return 1 - rate.astype(dtype) * weight_decay


class Adam(Optimizer):
    """Step by the average gradient over the root of the average squared gradient.

    `bias_correction` makes up for both averages starting at zero.
    """

    def __init__(
        self,
        learning_rate: _Rate,
        betas: Sequence[float] = [0.9, 0.999],
        eps: float = 1e-8,
        bias_correction: bool = False,
    ) -> None:
        super().__init__()
        self._require_betas(betas)
        self._require(eps >= 0, "eps must be at least 0", eps)
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = betas
        self.eps = eps
        self.bias_correction = bias_correction

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state.update(m=_zeros(self, parameter), v=_zeros(self, parameter))

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        beta1, beta2 = self.betas
        gradient = _squarable(gradient)
        m = _average(state, "m", beta1, gradient)
        v = _average(state, "v", beta2, _squared(gradient))
        if self.bias_correction:
            rate, correction = self._once(_bias_corrections, beta1, beta2, gradient.dtype)
        else:
            rate, correction = self._rate(gradient), None
        return _descend(parameter, rate, m, v, correction, self.eps)


class AdamW(Adam):
    """Adam, after shrinking each parameter by the share `learning_rate * weight_decay`."""

    def __init__(
        self,
        learning_rate: _Rate,
        betas: Sequence[float] = [0.9, 0.999],
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction)
        self.weight_decay = weight_decay

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        factor = self._once(_decay_factor, self.weight_decay, gradient.dtype)
        return super().apply_single(gradient, parameter * factor, state)


class Adamax(Adam):
    """Adam with a fading maximum of the gradient's size in place of its root mean square."""

    def __init__(
        self, learning_rate: _Rate, betas: Sequence[float] = [0.9, 0.999], eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate, betas, eps)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        m = _average(state, "m", self.betas[0], gradient)
        state["v"] = v = mx.maximum(self.betas[1] * widen(state["v"]), mx.abs(gradient))
        return parameter - _normalized(self._rate(gradient) * m, v, self.eps)


class Lion(Optimizer):
    """Step by the sign of a blend of the gradient and its moving average."""

    def __init__(
        self, learning_rate: _Rate, betas: Sequence[float] = [0.9, 0.99], weight_decay: float = 0.0
    ) -> None:
        super().__init__()
        self._require_betas(betas)
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = betas
        self.weight_decay = weight_decay

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["m"] = _zeros(self, parameter)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        beta1, beta2 = self.betas
        blend = beta1 * widen(state["m"]) + (1 - beta1) * gradient
        _average(state, "m", beta2, gradient)
        if self.weight_decay > 0:
            parameter = parameter * self._once(_decay_factor, self.weight_decay, gradient.dtype)
        return parameter - self._rate(gradient) * mx.sign(blend)


def _root_mean_square(x: mx.array) -> mx.array:
    return mx.linalg.norm(x) / math.sqrt(max(x.size, 1))


class Adafactor(Optimizer):
    """Like Adam, but a matrix keeps only the row and column means of its squared gradient.

    `relative_step` takes the learning rate from the step, and `scale_parameter` multiplies it by
    the parameter's size. `eps` holds the floors of the squared gradient and of that size.
    """

    def __init__(
        self,
        learning_rate: _Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta_1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        super().__init__()
        if learning_rate is not None:
            self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps
        self.clip_threshold = clip_threshold
        self.decay_rate = decay_rate
        self.beta_1 = beta_1
        self.weight_decay = weight_decay
        self.scale_parameter = scale_parameter
        self.relative_step = relative_step
        self.warmup_init = warmup_init

    def init_single(self, parameter: mx.array, state: _State) -> None:
        shape = parameter.shape
        if parameter.ndim >= 2:
            state["exp_avg_sq_row"] = _zeros(self, parameter, shape[:-1])
            state["exp_avg_sq_col"] = _zeros(self, parameter, shape[:-2] + shape[-1:])
        else:
            state["exp_avg_sq"] = _zeros(self, parameter)
        if self.beta_1 is not None:
            state["exp_avg"] = _zeros(self, parameter)

    def _step_size(self, parameter: mx.array) -> mx.array:
        if self.relative_step:
            rate = mx.minimum(1e-6 * self.step if self.warmup_init else 1e-2, mx.rsqrt(self.step))
        else:
            rate = self.learning_rate
        rate = rate.astype(parameter.dtype)
        if self.scale_parameter:
            return rate * mx.maximum(self.eps[1], _root_mean_square(parameter))
        return rate

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        gradient = _squarable(gradient)
        keep = 1 - (self.step**self.decay_rate).astype(parameter.dtype)
        square = _squared(gradient) + self.eps[0]
        if gradient.ndim >= 2:
            rows = _average(state, "exp_avg_sq_row", keep, mx.mean(square, -1))
            columns = _average(state, "exp_avg_sq_col", keep, mx.mean(square, -2))
            # The ratio of a row to the mean of all could underflow, so their roots are kept apart.
            by_column = mx.sqrt(mx.mean(rows, -1, keepdims=True)) * mx.rsqrt(columns)
            change = gradient * mx.rsqrt(rows)[..., None] * by_column[..., None, :]
        else:
            change = mx.rsqrt(_average(state, "exp_avg_sq", keep, square)) * gradient
        rate = self._step_size(parameter)
        change = rate * (change / mx.maximum(1.0, _root_mean_square(change) / self.clip_threshold))
        if self.beta_1 is not None:
            change = _average(state, "exp_avg", self.beta_1, change)
        if self.weight_decay:
            parameter = parameter - parameter * (self.weight_decay * rate)
        return parameter - change


def _orthogonalize(matrix: mx.array, steps: int) -> mx.array:
    """Bring the singular values near one, by a Newton-Schulz iteration of degree five."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, steps).T
    x = matrix / (mx.linalg.norm(matrix) + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        polynomial = mx.addmm(gram, gram, gram, alpha=2.0315, beta=-4.7750)
        x = mx.addmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(Optimizer):
    """Momentum whose step is made nearly orthogonal, for parameters of two dimensions or more."""

    def __init__(
        self,
        learning_rate: _Rate,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        super().__init__()
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.nesterov = nesterov
        self.ns_steps = ns_steps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _zeros(self, parameter)

    @_in_wide_dtype
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        change, rate = _average(state, "v", self.momentum, gradient), self._rate(gradient)
        if self.nesterov:
            change = (1 - self.momentum) * gradient + self.momentum * change
        if change.ndim >= 2:
            change = _orthogonalize(change.flatten(1), self.ns_steps).reshape(change.shape)
            rate = rate * math.sqrt(max(1, change.shape[-2] / change.shape[-1]))
        return parameter - rate * change


def clip_grad_norm(grads: Any, max_norm: float) -> tuple[Any, mx.array]:
    """Scale a tree down to a joint norm of at most `max_norm`; also give the norm it had."""
    clipped, norm = clip_by_norm(grads, max_norm)
    is_bfloat16 = {leaf.dtype for _, leaf in tree_flatten(grads)} == {mx.bfloat16}
    return clipped, norm.astype(mx.bfloat16) if is_bfloat16 else norm

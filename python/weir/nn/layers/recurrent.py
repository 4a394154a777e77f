"""Recurrent layers. They take `([batch,] length, features)`, and give the state at every step.

Within a call, the gated layers carry a 16-bit state in float32, where small changes add up.
"""

import math
from collections.abc import Callable
from typing import Any

import weir.core as mx
from weir._following import mark_stateless
from weir.nn._precision import widen
from weir.nn.layers.activations import relu, sigmoid, tanh
from weir.nn.layers.base import Module

_Step = Callable[[Any, mx.array], tuple[Any, list[mx.array]]]
# Tracing a step costs about as much as recording this many.
_FEWEST_SCANNED = 4


def _drives(x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    """The inputs' share of the gates, with the steps on the first axis."""
    x = mx.moveaxis(x, -2, 0)
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def _first_states(
    drives: mx.array, weight: mx.array, *given: mx.array | None
) -> tuple[mx.Dtype, list[mx.array]]:
    """The dtype of the results, and the first states at the shape that all later ones have."""
    states = [state for state in given if state is not None]
    shape = (*drives.shape[1:-1], weight.shape[1])
    shape = mx.broadcast_shapes(shape, *(state.shape for state in states))
    dtype = mx.result_type(drives, weight, *states)
    zeros = mx.zeros(shape, dtype)
    return dtype, [zeros if x is None else mx.broadcast_to(x, shape).astype(dtype) for x in given]


def _over_time(step: _Step, state: Any, drives: mx.array, may_trace: bool = True) -> list[mx.array]:
    """The step's outputs, each with the steps on the axis before the last."""
    if may_trace:
        mark_stateless(step)
    if not len(drives) or (may_trace and len(drives) >= _FEWEST_SCANNED):
        return [mx.moveaxis(y, 0, -2) for y in mx.scan(step, state, drives)[1]]
    outputs = []
    for drive in mx.unstack(drives):
        state, ys = step(state, drive)
        outputs.append(ys)
    return [mx.stack(list(ys), axis=-2) for ys in zip(*outputs, strict=True)]


class _Recurrent(Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def _uniform(self, *shape: int) -> mx.array:
        bound = 1 / math.sqrt(self.hidden_size)
        return mx.random.uniform(-bound, bound, shape)


class RNN(_Recurrent):
    """`hidden = nonlinearity(x @ Wxh.T + hidden @ Whh.T + bias)`, by default with tanh."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        super().__init__(hidden_size)
        self.nonlinearity = tanh if nonlinearity is None else nonlinearity
        if not callable(self.nonlinearity):
            raise ValueError(f"[RNN] The nonlinearity must be callable, not {nonlinearity!r}.")
        self.Wxh = self._uniform(hidden_size, input_size)
        self.Whh = self._uniform(hidden_size, hidden_size)
        self.bias = self._uniform(hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wxh.shape[1]}, hidden_size={self.hidden_size}, "
            f"nonlinearity={self.nonlinearity}, bias={self.bias is not None}"
        )

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        drives, recurrence = _drives(x, self.Wxh, self.bias), self.Whh.T
        _, (first,) = _first_states(drives, self.Whh, hidden)

        def step(hidden: mx.array, drive: mx.array) -> tuple[mx.array, list[mx.array]]:
            hidden = self.nonlinearity(mx.addmm(drive, hidden, recurrence))
            return hidden, [hidden]

        # Any other function may read values, keep state or change the dtype.
        is_plain = self.nonlinearity in (tanh, relu, sigmoid, mx.tanh, mx.sigmoid)
        return _over_time(step, first, drives, is_plain)[0]


class GRU(_Recurrent):
    """Gated recurrent units. The weights hold the reset gate, the update gate and the candidate."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size)
        self.Wx = self._uniform(3 * hidden_size, input_size)
        self.Wh = self._uniform(3 * hidden_size, hidden_size)
        self.b = self._uniform(3 * hidden_size) if bias else None
        self.bhn = self._uniform(hidden_size) if bias else None

    def _extra_repr(self) -> str:
        sizes = f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}"
        return f"{sizes}, bias={self.b is not None}"

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        drives, recurrence, bias = _drives(x, self.Wx, self.b), self.Wh.T, self.bhn
        if bias is not None and bias.dtype != drives.dtype:
            drives = drives.astype(mx.result_type(drives, bias))
        dtype, (first,) = _first_states(drives, self.Wh, hidden)

        def step(carried: mx.array, drive: mx.array) -> tuple[mx.array, list[mx.array]]:
            reset, update, candidate = mx.split(widen(drive), 3, axis=-1)
            old_reset, old_update, memory = mx.split(carried.astype(dtype) @ recurrence, 3, axis=-1)
            reset, update = mx.sigmoid(reset + old_reset), mx.sigmoid(update + old_update)
            candidate = mx.tanh(candidate + reset * (memory if bias is None else memory + bias))
            carried = (1 - update) * candidate + update * carried
            return carried, [carried.astype(dtype)]

        return _over_time(step, widen(first), drives)[0]


class LSTM(_Recurrent):
    """Long short-term memory, which gives the hidden states and the cell states.

    The weights hold the input gate, the forget gate, the candidate and the output gate.
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size)
        self.Wx = self._uniform(4 * hidden_size, input_size)
        self.Wh = self._uniform(4 * hidden_size, hidden_size)
        self.bias = self._uniform(4 * hidden_size) if bias else None

    def _extra_repr(self) -> str:
        sizes = f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}"
        return f"{sizes}, bias={self.bias is not None}"

    def __call__(
        self, x: mx.array, hidden: mx.array | None = None, cell: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        drives, recurrence = _drives(x, self.Wx, self.bias), self.Wh.T
        dtype, (hidden, cell) = _first_states(drives, self.Wh, hidden, cell)

        def step(state: list[mx.array], drive: mx.array) -> tuple[list[mx.array], list[mx.array]]:
            hidden, cell = state
            gates = widen(mx.addmm(drive, hidden, recurrence))
            write, forget, candidate, read = mx.split(gates, 4, axis=-1)
            cell = mx.sigmoid(forget) * cell + mx.sigmoid(write) * mx.tanh(candidate)
            hidden = (mx.sigmoid(read) * mx.tanh(cell)).astype(dtype)
            return [hidden, cell], [hidden, cell.astype(dtype)]

        states, cells = _over_time(step, [hidden, widen(cell)], drives)
        return states, cells

"""Loops over trees, whose body is traced once."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from weir import _native as mx
from weir._following import is_stateless, mark_stateless
from weir._native import _scan, _while_loop, array
from weir.utils import tree_flatten, tree_map

__all__ = ["scan", "while_loop"]

_NUMBERS = (bool, int, float, complex)


def _as_array(name: str, what: str, leaf: Any) -> array:
    if isinstance(leaf, array):
        return leaf
    if not isinstance(leaf, _NUMBERS) and not hasattr(leaf, "__array__"):
        raise TypeError(
            f"[{name}] The leaves of {what} must be arrays, numbers or None, "
            f"not {type(leaf).__name__}."
        )
    return array(leaf)


def _leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in tree_flatten(tree) if leaf is not None]


def _arrays(name: str, what: str, tree: Any) -> list[array]:
    return [_as_array(name, what, leaf) for leaf in _leaves(tree)]


def _fill(tree: Any, arrays: Iterable[array]) -> Any:
    rest = iter(arrays)
    return tree_map(lambda leaf: leaf if leaf is None else next(rest), tree)


def _outline(node: Any) -> str:
    """One level of a tree, in words that are equal if two levels match."""
    if isinstance(node, dict):
        return f"a dict with the keys {', '.join(sorted(map(repr, node)))}"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return "None" if node is None else "an array"


class _Promoted(Exception):
    """A number in the first carry has taken another dtype, so the body must be traced again."""


class _Carry:
    """The first carry, as a tree and as a list of arrays."""

    def __init__(self, name: str, tree: Any) -> None:
        self.name, self.tree = name, tree
        self.arrays = _arrays(name, "the carry", tree)
        self.numbers = {i: x for i, x in enumerate(_leaves(tree)) if type(x) in _NUMBERS}

    def _matched(self, first: Any, given: Any, path: str) -> list[Any]:
        if _outline(first) != _outline(given):
            raise ValueError(
                f"[{self.name}] The carry must keep its structure, but the body takes carry{path} "
                f"as {_outline(first)}, and gives {_outline(given)}."
            )
        if not isinstance(first, dict | list | tuple):
            return [] if first is None else [given]
        keys = first if isinstance(first, dict) else range(len(first))
        return [
            x for key in keys for x in self._matched(first[key], given[key], f"{path}[{key!r}]")
        ]

    def next_arrays(self, tree: Any) -> list[array]:
        """The arrays of the carry that the body gave, in the order of the first."""
        arrays = [
            array(leaf, (first + leaf).dtype)
            if type(leaf) in _NUMBERS
            else _as_array(self.name, "the carry", leaf)
            for first, leaf in zip(self.arrays, self._matched(self.tree, tree, ""), strict=True)
        ]
        promoted = [i for i in self.numbers if arrays[i].dtype != self.arrays[i].dtype]
        for index in promoted:
            number, dtype = self.numbers.pop(index), arrays[index].dtype
            self.arrays[index] = array(number, (mx.zeros((), dtype) + number).dtype)
        if promoted:
            raise _Promoted
        return arrays

    def settle(self, loop: Callable[[list[array]], Any]) -> Any:
        """Run the loop, once each number has the dtype that the body gives it."""
        while True:
            try:
                return loop(self.arrays)
            except _Promoted:
                continue


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Do `carry, y = f(carry, x)` for each row `x` of `xs`. Give the last carry and each `y`.

    `init`, `xs` and `y` are trees, and the carry must keep its structure, shapes and dtypes. The
    `y`s are stacked on a new first axis. With no array in `xs`, `length` is the number of steps.
    With `reverse`, the last row comes first, and each `y` stays at its row's position. The Python
    of `f` runs once, and cannot read its arguments.
    """
    if length is not None and operator.index(length) < 0:
        raise ValueError(f"[scan] The length must not be negative, but is {length}.")
    carry, rows, outputs = _Carry("scan", init), _arrays("scan", "xs", xs), None

    def step(arrays: list[array], x: list[array]) -> tuple[list[array], list[array]]:
        nonlocal outputs
        pair = f(_fill(init, arrays), _fill(xs, x))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"[scan] The body must give a pair (carry, y), not {_outline(pair)}.")
        outputs = pair[1]
        return carry.next_arrays(pair[0]), _arrays("scan", "y", outputs)

    if is_stateless(f):
        mark_stateless(step)
    last, stacks = carry.settle(lambda first: _scan(step, first, rows, length, bool(reverse)))
    return _fill(init, last), _fill(outputs, stacks)


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Do `value = body_fun(value)` while `cond_fun(value)` is true, and give the last value.

    The value is a tree, which must keep its structure, shapes and dtypes. The Python of `body_fun`
    runs once, and neither function can read its argument. It has no reverse derivative.
    """
    carry = _Carry("while_loop", init_val)

    def holds(arrays: list[array]) -> array:
        flag = cond_fun(_fill(init_val, arrays))
        if not isinstance(flag, array | bool):
            kind = type(flag).__name__
            raise TypeError(f"[while_loop] The condition must give one bool, not {kind}.")
        return array(flag)

    def step(arrays: list[array]) -> list[array]:
        return carry.next_arrays(body_fun(_fill(init_val, arrays)))

    return _fill(init_val, carry.settle(lambda first: _while_loop(holds, step, first)))

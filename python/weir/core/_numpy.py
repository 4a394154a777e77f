"""NumPy's operators and functions on weir's arrays.

NumPy reads an array's values, which would cut a derivative. So where an operand depends on the
arguments of a running transform, weir's op of that name is called. Elsewhere NumPy works as it
does on any buffer.
"""

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from weir import _native
from weir._native import _is_tracked, array, fft, linalg

# Where NumPy's name is not weir's.
_NAMES = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "fabs": "abs",
    "invert": "bitwise_invert",
    "ravel": "flatten",
}
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}
# Besides the ufuncs, these compute with no Python code of NumPy's on the stack.
_C_FUNCTIONS = {"concatenate", "inner", "vdot", "where"}
# These answer False if a conversion raises.
_CATCH_ALL = {np.array_equal, np.array_equiv}
_CATCH_ALL_CODE = {inspect.unwrap(function).__code__ for function in _CATCH_ALL}
_NAMESPACES = {"numpy": _native, "numpy.linalg": linalg, "numpy.fft": fft}


def _dot(left: Any, right: Any) -> array:
    a, b = _native.asarray(left), _native.asarray(right)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return _native.tensordot(a, b, [[a.ndim - 1], [max(b.ndim - 2, 0)]])


def _counterpart(function: Any) -> Callable[..., Any] | None:
    name = function.__name__
    if function is np.dot:
        return _dot
    # Other packages make ufuncs too, and may mean something else by a name.
    is_numpys = getattr(np, name, None) is function
    namespace = _native if is_numpys else _NAMESPACES.get(getattr(function, "__module__", ""))
    return getattr(namespace, _NAMES.get(name, name), None)


def _cut_by(culprit: str) -> TypeError:
    return TypeError(
        f"{culprit} would cut the derivative of an array that a transform is following. Use "
        "weir's ops, or np.array(x) to take the values as constants."
    )


def _without_derivative(name: str, result: Any) -> Any:
    """NumPy's result, if it is of a kind that has no derivative to lose."""
    for part in result if isinstance(result, tuple | list) else [result]:
        if isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "fc":
            raise _cut_by(f"NumPy's {name}")
    return result


@functools.lru_cache(maxsize=256)
def _computation_at(code: CodeType, offset: int) -> str | None:
    """What the instruction at `offset` is, if it is an operator or a call of a C function that
    computes. A plain conversion, such as `np.array(x)`, is neither."""

    def start(instruction: dis.Instruction) -> Any:
        return instruction.positions and instruction.positions[::2]

    *before, last = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if last.opname == "BINARY_OP" and last.argrepr != "[]":
        return f"A list as an operand of NumPy's `{last.argrepr}`"
    # A call starts at the line and column of its callee, and its arguments do not.
    loads = [each for each in before if each.opname.startswith("LOAD_")]
    names = [each.argval for each in loads if start(each) == start(last)]
    if "CALL" not in last.opname or not names or not isinstance(name := names[-1], str):
        return None
    if name == "dot":
        return "`a.dot(x)`, unlike `a @ x`,"
    is_computation = name in _C_FUNCTIONS or isinstance(vars(np).get(name), np.ufunc)
    return f"A list in NumPy's {name}" if is_computation else None


def check_read() -> None:
    """Raise if the reader of a tracked array's buffer is about to compute with it.

    NumPy offers no hook for an array in a list, or for an operand of `ndarray.dot`, of a masked
    array or of a sparse matrix. Only the calling code tells those from `np.array(x)`.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    # The hooks below check what NumPy makes of the values.
    if any(module == __name__ or module.startswith("numpy.testing") for module in modules):
        return
    # A bool has no derivative to lose.
    if frames[0].f_code in _CATCH_ALL_CODE:
        return
    if modules[0].startswith(("numpy.", "scipy.sparse.")):
        raise _cut_by(f"A conversion in {modules[0]}")
    if culprit := _computation_at(frames[0].f_code, frames[0].f_lasti):
        raise _cut_by(culprit)


class ReadError(BaseException):
    """A read failed where NumPy would take any `Exception` to mean that two arrays differ."""


def _view_or_read_error(a: array) -> memoryview:
    try:
        return memoryview(a)
    except Exception as error:
        raise ReadError(str(error)) from error


def guard_for_reader() -> Callable[[array], memoryview] | None:
    """How to read for a caller that would drop an error. NumPy has no hook for arrays in a list."""
    return _view_or_read_error if sys._getframe(1).f_code in _CATCH_ALL_CODE else None


def _as_numpy(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_numpy, value))
    return np.asarray(value) if isinstance(value, array) else value


def _array_ufunc(self: array, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    def in_numpy() -> Any:
        converted = {key: _as_numpy(value) for key, value in options.items()}
        return getattr(ufunc, method)(*_as_numpy(inputs), **converted)

    targets = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, array) for target in targets):
        raise TypeError(f"NumPy's {ufunc.__name__} can write only into NumPy's arrays.")
    if not _is_tracked(inputs):
        return in_numpy()
    if targets:
        raise TypeError(
            f"NumPy's {ufunc.__name__} cannot write an array that a transform is following into "
            "one of its own. Write `a = a + x` for `a += x`."
        )
    if method == "__call__" and not options and (op := _counterpart(ufunc)):
        return op(*inputs)
    if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
        return getattr(_native, _REDUCTIONS[ufunc.__name__])(*inputs, **{"axis": 0, **options})
    return _without_derivative(ufunc.__name__, in_numpy())


def _array_function(
    self: array, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if not all(issubclass(each, array | np.ndarray) for each in types):
        return NotImplemented
    # This is what NumPy calls when no operand overrides the function.
    in_numpy = getattr(function, "_implementation", function)
    if not _is_tracked((args, options)):
        if function in _CATCH_ALL:
            args, options = _as_numpy(args), {key: _as_numpy(it) for key, it in options.items()}
        return in_numpy(*args, **options)
    if op := _counterpart(function):
        return op(*args, **options)
    return _without_derivative(function.__name__, in_numpy(*args, **options))


array.__array_ufunc__ = _array_ufunc  # type: ignore[attr-defined]
array.__array_function__ = _array_function  # type: ignore[attr-defined]

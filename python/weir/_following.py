"""Tells `compile` which modules and optimizers a function uses, so that it follows their state.

The hooks are on the classes only while a function is being traced, so plain code pays nothing.
"""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from weir._native import _follow

_Class = TypeVar("_Class", bound=type)
_HOOKED = ("__getattribute__", "__setattr__", "__getitem__", "__setitem__", "__iter__")

# Each hooked method's class and name, the class's own definition if it has one, and the hook.
_methods: list[tuple[type, str, Any, Callable[..., Any]]] = []
_lock = threading.RLock()
_open_traces: set[object] = set()


def _hook(method: Callable[..., Any]) -> Callable[..., Any]:
    def hook(self: object, *args: Any) -> Any:
        _follow(self)
        return method(self, *args)

    return hook


def followed(cls: _Class) -> _Class:
    """Make compiled functions follow the instances that they use: their items, or `_state`."""
    with _lock:
        for name in _HOOKED:
            if hasattr(cls, name):
                _methods.append((cls, name, vars(cls).get(name), _hook(getattr(cls, name))))
        if _open_traces:
            _install_hooks()
    return cls


def _install_hooks() -> None:
    for cls, name, _, hook in _methods:
        if vars(cls).get(name) is not hook:
            setattr(cls, name, hook)


def _remove_hooks() -> None:
    for cls, name, own, hook in _methods:
        if vars(cls).get(name) is not hook:
            continue
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)


def mark_stateless(function: Callable[..., Any]) -> None:
    """Promise that a function uses no module or optimizer. Setting the hooks would take longer than
    tracing a small function does, since Python updates every subclass."""
    vars(function)["_is_stateless"] = True


def is_stateless(function: Callable[..., Any]) -> bool:
    return isinstance(function, FunctionType) and "_is_stateless" in vars(function)


def trace(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with the hooks in place."""
    if is_stateless(function):
        return function(*args, **kwargs)
    # Ctrl-C may come between any two lines. At worst it leaves hooks that nothing needs.
    own = object()
    try:
        with _lock:
            _open_traces.add(own)
            _install_hooks()
        return function(*args, **kwargs)
    finally:
        with _lock:
            _open_traces.discard(own)
            if not _open_traces:
                _remove_hooks()

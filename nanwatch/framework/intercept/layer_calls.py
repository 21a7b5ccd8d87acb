"""Hands each call of a layer to the thread's observer. native/observers.c has the twin of the wrapper."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any, Callable

from ... import native
from ...errors import NonFiniteError
from ..layers import Layer
from ..observers import current, return_to
from ..patches import Patches


class _LayerCall:
    """Takes the place of `Layer.__call__`. A call that nobody observes gets Paddle's method, and so no extra frame."""

    def __init__(self, original: Callable[..., Any], in_python: Callable[..., Any]) -> None:
        self.original = original
        self.in_python = in_python

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Callable[..., Any]:
        if layer is None:
            return self.in_python
        if current.observer.on_layer is None:
            return MethodType(self.original, layer)
        return MethodType(self.in_python, layer)


def intercept_layer_calls(patches: Patches) -> None:
    """Make `layer(...)` go to the observer's `on_layer`."""
    call = Layer.__call__

    # Code that walks the stack knows a layer call by the names `__call__` and `self`.
    @functools.wraps(call)
    def __call__(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        observer = current.observer
        if observer.on_layer is None:
            return call(self, *args, **kwargs)
        try:
            return observer.on_layer(call, self, args, kwargs)
        except NonFiniteError as stop:  # the frames below here are nanwatch's own, and would only hide the user's
            raise stop.with_traceback(None) from None
        except BaseException:
            return_to(observer)
            raise

    patches.set(Layer, "__call__", native.layer_call_twin(_LayerCall(call, __call__)))


def use_python_function(patches: Patches) -> None:
    """Make `Layer.__call__` the wrapper's plain Python function, until the patches are undone."""
    in_python = getattr(vars(Layer)["__call__"], "in_python", None)
    if in_python is not None:  # otherwise it has been done, or another tool has patched over ours
        patches.set(Layer, "__call__", in_python)

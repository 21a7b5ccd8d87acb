"""Shows the forward and the backward of a PyLayer to the thread's observer, as one op each."""

from __future__ import annotations

import inspect
from types import BuiltinFunctionType
from typing import Any

from paddle.autograd.py_layer import PyLayer, PyLayerBackward
from paddle.base import core

from ..aliases import possible_aliases
from ..observers import current
from ..ops import OpSpec, observed
from ..patches import Patches

PYLAYER = "apply"
PYLAYER_BACKWARD = "backward"


def intercept_pylayers(patches: Patches) -> None:
    """Patch the base classes of every PyLayer."""
    bind_apply = inspect.getattr_static(core.eager.PyLayer, "apply").__get__  # it is a class method, written in C++

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function = bind_apply(None, cls)
        handler = current.observer.on_op
        if handler is None:
            return function(*args, **kwargs)
        return handler(OpSpec(cls.__name__, "python", PYLAYER, function), args, kwargs)

    patches.set(PyLayer, "apply", classmethod(apply))
    backward = OpSpec("PyLayer", "python", PYLAYER_BACKWARD, PyLayerBackward.backward)
    patches.set(PyLayerBackward, "backward", observed(backward))
    _replace_bound_applies(patches)


def _replace_bound_applies(patches: Patches) -> None:
    """Patch the globals that were bound before the watch, as in `gelu = Gelu.apply`."""
    for module, name, value in possible_aliases():
        if type(value) is not BuiltinFunctionType or value.__name__ != PYLAYER:
            continue
        cls = value.__self__
        if isinstance(cls, type) and issubclass(cls, PyLayer):
            patches.set(module, name, vars(PyLayer)[PYLAYER].__get__(None, cls))

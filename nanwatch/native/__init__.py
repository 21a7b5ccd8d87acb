"""Chooses between the compiled core and the Python core. No other module knows which one is in use.

The compiled core holds C twins of the code that runs for each layer, op and tensor of a healthy step. A twin handles
the ordinary case and hands any other to the Python code, which is the specification. With the Python core, each
function here gives the Python code back unchanged.
"""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable, TypeVar

_Code = TypeVar("_Code", bound=Callable[..., Any])

# The kinds of wrapper, as in observers.c.
_OP = 0
_WRITING_OP = 1
_LAYER_CALL = 2

_WANTED = os.environ.get("NANWATCH_CORE", "").strip().lower()


def _import_compiled_core() -> Any:
    """Return the compiled module, or None if it is not wanted or was not built."""
    if _WANTED == "python":
        return None
    try:
        return importlib.import_module(f"{__name__}._compiled")
    except ImportError:
        return None


_compiled = _import_compiled_core()


class _NoQueue:
    """Stands in for the compiled queues in the Python core. It replaces none of a scanner's methods."""

    def connect(self, launcher: Any, entry_points: tuple[int, ...]) -> None:
        """Do nothing, since the scanner's Python code uses the launcher itself."""


# A scanner that has one of these as its first base class gets the twins of its methods from it.
Queue: Any = _NoQueue
CudaQueue: Any = _NoQueue
if _compiled is not None:
    Queue = _compiled.Queue
    CudaQueue = _compiled.CudaQueue


def share(**objects: Any) -> None:
    """Give the twins the Python classes and functions that they use. `native.h` lists their names."""
    if _compiled is not None:
        _compiled.share(**objects)


def twin(python: _Code) -> _Code:
    """Replace a function or a class by its C twin of the same name."""
    if _compiled is None:
        return python
    return getattr(_compiled, python.__name__)


def use_twin_methods(cls: type) -> None:
    """Replace those methods of a shared class that have C twins."""
    if _compiled is not None:
        _compiled.use_twin_methods(cls)


def op_twin(wrapper: Any, spec: Any) -> Any:
    """Return the C twin of the wrapper around the op that `spec` describes."""
    if _compiled is None:
        return wrapper
    if spec.is_in_place:
        return _compiled.Wrapper(spec.function, wrapper, _WRITING_OP, spec)
    return _compiled.Wrapper(spec.function, wrapper, _OP, spec)


def layer_call_twin(wrapper: Any) -> Any:
    """Return the C twin of the wrapper around `Layer.__call__`. Both have the attribute `in_python`."""
    if _compiled is None:
        return wrapper
    return _compiled.Wrapper(wrapper.original, wrapper.in_python, _LAYER_CALL, None)


def core_in_use() -> str:
    """Name the core. Raise ValueError if it is not the one that NANWATCH_CORE asks for."""
    if _WANTED not in ("", "python", "native"):
        raise ValueError(f"NANWATCH_CORE must be 'python' or 'native', not {_WANTED!r}")
    if _compiled is not None:
        return f"native ({_compiled.instructions})"
    if _WANTED == "native":
        raise ValueError("NANWATCH_CORE is 'native', but nanwatch was installed without a C compiler")
    return "python"

"""Chooses between the compiled core and the Python core. No other module knows which one is in use.

The compiled core holds C twins of the code that runs for each layer, op and tensor of a healthy step. A twin handles
the ordinary case and hands any other to the Python code, which is the specification. With the Python core, each
function here gives the Python code back unchanged.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from typing import Any, Callable, TypeVar

_Code = TypeVar("_Code", bound=Callable[..., Any])

_OP, _WRITING_OP, _LAYER_CALL = range(3)  # the kinds of wrapper, as in observers.c
_WANTED = os.environ.get("NANWATCH_CORE", "").strip().lower()

_compiled: Any = None
if _WANTED != "python":
    with contextlib.suppress(ImportError):
        _compiled = importlib.import_module(f"{__name__}._compiled")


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
        _compiled.take_over(cls)


def op_twin(wrapper: Any, spec: Any) -> Any:
    """Return the C twin of the wrapper around the op that `spec` describes."""
    if _compiled is None:
        return wrapper
    if spec.is_in_place:
        return _compiled.Wrapper(spec.function, wrapper, _WRITING_OP, spec)
    return _compiled.Wrapper(spec.function, wrapper, _OP, spec)


def layer_call_twin(wrapper: Any) -> Any:
    """Return the C twin of the wrapper around `Layer.__call__`."""
    if _compiled is None:
        return wrapper
    compiled = _compiled.Wrapper(wrapper.original, wrapper.in_python, _LAYER_CALL, None)
    compiled.in_python = wrapper.in_python
    return compiled


def scan_queue() -> Any:
    """Return the base class that lets a scanner queue tensors in C. The Python core has none."""
    if _compiled is None:
        return None
    return _compiled.Queue


def core_in_use() -> str:
    """Name the core. Raise ValueError if it is not the one that NANWATCH_CORE asks for."""
    if _WANTED not in ("", "python", "native"):
        raise ValueError(f"NANWATCH_CORE must be 'python' or 'native', not {_WANTED!r}")
    if _compiled is not None:
        return f"native ({_compiled.instructions})"
    if _WANTED == "native":
        raise ValueError("NANWATCH_CORE is 'native', but nanwatch was installed without a C compiler")
    return "python"

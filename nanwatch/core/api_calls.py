"""Names the public Paddle function or layer through which a user's line reached an op."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from types import CodeType
from typing import Any, NamedTuple

_GLUE = tuple(f"paddle.{name}." for name in ("distributed", "base", "utils", "autograd", "jit", "hapi"))
_PLAIN_LAYERS = ("Layer", "Sequential")
_HOOKS = "paddle.nn.utils."  # they run inside the call of the layer that they were put on


class ApiCall(NamedTuple):
    """One call that a user's line makes. The ops inside one function of Paddle's have equal ones."""

    offset: int  # of the call in the user's code
    codes: tuple[CodeType, ...]  # the functions between that line and the op, innermost first


NO_API_CALL = ApiCall(-1, ())


def public_name(api_call: ApiCall, layer: object = None) -> str | None:
    """As in "std", "Linear" or "Categorical.log_prob". `layer` tells apart those that share a `forward`."""
    modules = list(map(_module_of, api_call.codes))
    hook = next((module for module in modules if module.startswith(_HOOKS) and module.endswith("_hook")), None)
    if hook is not None:
        return hook[len(_HOOKS) : -len("_hook")]
    for code, module in zip(reversed(api_call.codes), reversed(modules)):
        name = _name_in(module, code, layer) if module.startswith("paddle.") and not module.startswith(_GLUE) else None
        if name is not None:
            return name
    return None


@functools.lru_cache(maxsize=4096)
def outermost(api_call: ApiCall) -> tuple[int, CodeType | None]:
    """What is the same for all the ops of one call of a public function."""
    public = (code for code in reversed(api_call.codes) if public_name(ApiCall(0, (code,))))
    return api_call.offset, next(public, None)


def _name_in(module: str, code: CodeType, layer: object) -> str | None:
    members = vars(sys.modules[module])
    if code.co_name in members:
        return None if code.co_name.startswith("_") else code.co_name
    for cls in members.values():
        method: Any = vars(cls).get(code.co_name) if isinstance(cls, type) else None
        if getattr(inspect.unwrap(method), "__code__", None) is code and cls.__name__ not in _PLAIN_LAYERS:
            name = type(layer).__name__ if isinstance(layer, cls) and code.co_name == "forward" else cls.__name__
            if code.co_name in ("forward", "__init__"):
                return None if name.startswith("_") else name
            return None if code.co_name.startswith("_") else f"{name}.{code.co_name}"
    return None


@functools.lru_cache(maxsize=None)
def _module_of(code: CodeType) -> str:
    parts = os.path.splitext(code.co_filename)[0].split(os.sep)
    names = (".".join(parts[start:]) for start, part in enumerate(parts) if part == "paddle")
    return next((name for name in names if name in sys.modules), "")

"""Names the public Paddle function or layer through which a user's line reached an op."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from types import CodeType
from typing import Any, NamedTuple

# These packages only pass a call on, so their functions are never the one to name.
_FORWARDING_PACKAGES = tuple(f"paddle.{name}." for name in ("distributed", "base", "utils", "autograd", "jit", "hapi"))
_FORWARDING_LAYERS = ("Layer", "Sequential")

# A hook such as `weight_norm` runs inside the call of the layer that it was put on. It is named after its module.
_HOOK_PREFIX = "paddle.nn.utils."
_HOOK_SUFFIX = "_hook"


class ApiCall(NamedTuple):
    """One call that a user's line makes. The ops inside one function of Paddle's have equal ones."""

    offset: int  # of the call in the user's bytecode
    codes: tuple[CodeType, ...]  # the functions between that line and the op, innermost first


NO_API_CALL = ApiCall(-1, ())


def public_name(api_call: ApiCall, layer: object = None) -> str | None:
    """Return the name of the outermost public function or layer, such as "std", "Linear" or "Categorical.log_prob".

    `layer` tells apart the classes that share a `forward`.
    """
    for code in api_call.codes:
        module = _module_of(code)
        if module.startswith(_HOOK_PREFIX) and module.endswith(_HOOK_SUFFIX):
            return module[len(_HOOK_PREFIX) : -len(_HOOK_SUFFIX)]
    for code in reversed(api_call.codes):
        module = _module_of(code)
        if not module.startswith("paddle.") or module.startswith(_FORWARDING_PACKAGES):
            continue
        name = _public_name_in(module, code, layer)
        if name is not None:
            return name
    return None


@functools.lru_cache(maxsize=4096)
def outermost(api_call: ApiCall) -> tuple[int, CodeType | None]:
    """Return a key that is the same for all the ops of one call of a public function."""
    for code in reversed(api_call.codes):
        if public_name(ApiCall(0, (code,))):
            return api_call.offset, code
    return api_call.offset, None


def _public_name_in(module: str, code: CodeType, layer: object) -> str | None:
    """Return the name of the function or method of `module` that has this code, or None if it is private."""
    members = vars(sys.modules[module])
    if code.co_name in members:
        return _unless_private(code.co_name)
    cls = _class_that_defines(code, members)
    if cls is None:
        return None
    if code.co_name == "forward" and isinstance(layer, cls):
        return _unless_private(type(layer).__name__)
    if code.co_name in ("forward", "__init__"):
        return _unless_private(cls.__name__)
    if code.co_name.startswith("_"):
        return None
    return f"{cls.__name__}.{code.co_name}"


def _class_that_defines(code: CodeType, members: dict[str, Any]) -> type | None:
    """Find the class among a module's members that has a method with this code."""
    for member in members.values():
        if not isinstance(member, type) or member.__name__ in _FORWARDING_LAYERS:
            continue
        method: Any = vars(member).get(code.co_name)
        if getattr(inspect.unwrap(method), "__code__", None) is code:
            return member
    return None


def _unless_private(name: str) -> str | None:
    if name.startswith("_"):
        return None
    return name


@functools.lru_cache(maxsize=None)
def _module_of(code: CodeType) -> str:
    """Return the name of Paddle's module that holds this code, or "" if the code is not Paddle's."""
    parts = os.path.splitext(code.co_filename)[0].split(os.sep)
    for start, part in enumerate(parts):
        if part != "paddle":
            continue
        name = ".".join(parts[start:])
        if name in sys.modules:  # otherwise this is only a folder that has the same name
            return name
    return ""

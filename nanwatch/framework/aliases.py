"""Patches the other names that modules have for Paddle's functions, as `from paddle.linalg import matmul` makes."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Iterator, NamedTuple

from paddle import _C_ops, _legacy_C_ops

from .patches import Patches

# The Python functions whose aliases are patched, besides those that save.
_PATCHED_FUNCTIONS = ("vector_to_parameters", "load_state_dict")


class _Search(NamedTuple):
    """What the search of one module found. It is used again while the module is the same and has as many members."""

    module_id: int
    member_count: int
    names: list[str]


_searches: dict[str, _Search] = {}  # by the module's name


def replace_aliases(patches: Patches, replacements: dict[int, Any]) -> None:
    """Patch each name that a module has bound to one of some functions.

    `replacements` maps the id of each function to what takes its place.
    """
    for module, name, value in possible_aliases():
        if id(value) not in replacements and type(value) is FunctionType:  # it may be an earlier watch's wrapper
            value = getattr(value, "__wrapped__", None)
        if id(value) in replacements:
            patches.set(module, name, replacements[id(value)])


def possible_aliases() -> Iterator[tuple[ModuleType, str, Any]]:
    """Yield the module, the name and the value of each global that may be a function which nanwatch patches."""
    for module_name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType):  # `isinstance` could make a lazy module load itself
            continue
        members = _members_of(module)
        for name in _candidate_names(module_name, module, members):
            yield module, name, members.get(name)


def _members_of(module: ModuleType) -> dict[str, Any]:
    """Return a module's dict, without loading a module that loads itself at its first use."""
    return ModuleType.__getattribute__(module, "__dict__")


def _candidate_names(module_name: str, module: ModuleType, members: dict[str, Any]) -> list[str]:
    """List the names in a module that may be bound to a function which nanwatch patches."""
    search = _searches.get(module_name)
    if search is not None and search.module_id == id(module) and search.member_count == len(members):
        return search.names
    member_count = len(members)
    if _is_left_alone(module_name, module, members):
        names = []
    else:
        names = [name for name, value in list(members.items()) if _may_be_patched(value)]
    _searches[module_name] = _Search(id(module), member_count, names)
    return names


def _is_left_alone(module_name: str, module: ModuleType, members: dict[str, Any]) -> bool:
    """Return whether a module is where the ops come from, or is nanwatch's own and needs the unpatched ones."""
    if module is _C_ops or module is _legacy_C_ops or module_name.startswith("nanwatch."):
        return True
    real_name = getattr(members.get("__spec__"), "name", members.get("__name__", ""))
    return ".libpaddle" in real_name


def _may_be_patched(value: object) -> bool:
    if type(value) is FunctionType:
        has_patched_name = "save" in value.__name__ or value.__name__ in _PATCHED_FUNCTIONS
        return has_patched_name and str(value.__module__).startswith("paddle.")
    if type(value) is BuiltinFunctionType:
        return not value.__module__ or "paddle" in str(value.__module__)
    return False

"""Lists the names that a function's code uses, without running it."""

from __future__ import annotations

import functools
import inspect
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .sites import installed_package_of, is_user_file

_MAX_CALLABLES = 64


def names_in(code: CodeType) -> set[str]:
    """Collect the names of the globals and attributes that a function uses, in its inner functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names


def names_reached_from(start: Any) -> set[str]:
    """Collect the names that a callable uses, and those of the helpers that it calls within its own package."""
    names: set[str] = set()
    packages: set[str | None] = {None}  # None stands for the program's own files
    callables = [start]
    for each in callables:  # the list grows during the loop
        function, owner = _function_and_owner(each)
        if function is None or not is_user_file(function.__code__.co_filename):
            continue
        package = installed_package_of(function.__code__.co_filename)
        if each is start:
            packages.add(package)
        if package not in packages:
            continue
        used = names_in(function.__code__)
        names |= used
        for helper in _values_named(used, function, owner):
            if callable(helper) and len(callables) < _MAX_CALLABLES and not any(helper is old for old in callables):
                callables.append(helper)
    return names


def _function_and_owner(each: Any) -> tuple[FunctionType | None, Any]:
    """Return the Python function that a call runs, and the object that it gets as `self`."""
    owner = None
    while isinstance(each, functools.partial):
        each = each.func
    if isinstance(each, MethodType):
        owner = each.__self__
        each = each.__func__
    elif not isinstance(each, FunctionType):
        owner = each
        each = inspect.getattr_static(type(each), "__call__", None)
    if isinstance(each, FunctionType):
        return each, owner
    return None, None


def _values_named(names: set[str], function: FunctionType, owner: Any) -> list[Any]:
    """Look up the names in the function's globals, in the modules among those, and in `owner`. Add its closure."""
    values = [function.__globals__.get(name) for name in sorted(names)]
    for module in [value for value in values if issubclass(type(value), ModuleType)]:
        values += [inspect.getattr_static(module, name, None) for name in sorted(names)]
    for name in sorted(names):
        member = inspect.getattr_static(owner, name, None)
        if isinstance(member, (staticmethod, classmethod)):
            member = member.__func__
        if isinstance(member, FunctionType):
            member = MethodType(member, owner)
        values.append(member)
    return values + [content_of(cell) for cell in function.__closure__ or ()]


def content_of(cell: Any) -> Any:
    """Return the value of a closure variable."""
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None

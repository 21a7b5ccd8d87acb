"""Saves and restores the Python objects that a user's `forward` may change: containers, generators, plain objects."""

from __future__ import annotations

import dis
import enum
import functools
import random
from collections import deque
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterable, Iterator

import numpy as np

from .trees import ATOMS, fields_of, is_plain_object

Restore = Callable[[], None]

CONTAINERS = (list, dict, set, deque)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_IMMUTABLE = (tuple, frozenset, range, complex, enum.Enum, np.generic, np.dtype, type(...))
_PURE_LIBRARIES = frozenset({"paddle", "numpy", "math", "operator", "functools", "itertools", "random", "typing"})
_IMPURE_BUILTINS = frozenset({"print", "open", "input", "exec", "eval", "next", "globals"})
_MAX_OBJECTS = 100_000
_MAX_ARRAY_BYTES = 16 << 20


def saved(node: Any) -> Restore | None:
    """A function that makes `node` again what it is now, one level deep. None if its type is not known."""
    if isinstance(node, CONTAINERS):
        return functools.partial(refill, node, list(node.items() if isinstance(node, dict) else node))
    if isinstance(node, np.random.Generator):
        return functools.partial(setattr, node.bit_generator, "state", node.bit_generator.state)
    if isinstance(node, np.random.RandomState):
        return functools.partial(node.set_state, node.get_state(legacy=False))
    if type(node) is random.Random:
        return functools.partial(node.setstate, node.getstate())
    if isinstance(node, np.ndarray) and node.flags.writeable and node.nbytes <= _MAX_ARRAY_BYTES:
        return functools.partial(np.copyto, node, node.copy())
    if is_plain_object(node) and hasattr(node, "__dict__"):
        return saved(vars(node))
    return None


def refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(content))
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def reachable(roots: Iterable[Any], passed_over: Any) -> Iterator[Any]:
    """The objects that hang from `roots` through containers and attributes, but for instances of `passed_over`."""
    pending = list(roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        node = pending.pop()
        if type(node) in ATOMS or isinstance(node, passed_over) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        if isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, (*CONTAINERS, tuple)):
            pending += node
        elif is_plain_object(node) and not is_library_object(node):
            pending += fields_of(node).values()


def is_library_object(node: object) -> bool:
    """Loggers, locks, queues and process groups are shared with other code, which a restore would upset."""
    return type(node).__module__.split(".")[0] in ("logging", "threading", "queue", "multiprocessing", "paddle")


def is_restorable(roots: Iterable[Any], passed_over: Any) -> bool:
    """Whether saving and restoring all that is reachable from `roots` undoes whatever code can do with them."""
    seen: set[CodeType] = set()
    for node in reachable(roots, passed_over):
        if callable(node):
            if not _changes_nothing_outside(node, passed_over, seen):
                return False
        elif not isinstance(node, _IMMUTABLE) and not _is_pure_library(type(node)):
            if is_library_object(node) or saved(node) is None:
                return False
            methods = [member for name, member in vars(type(node)).items() if name != "__init__"]
            if not is_restorable_code(methods, passed_over, seen):
                return False
    return True


def is_restorable_code(members: Iterable[Any], passed_over: Any, seen: set[CodeType]) -> bool:
    functions = [getattr(member, "__func__", member) for member in members]
    return all(_changes_nothing_outside(each, passed_over, seen) for each in functions if type(each) is FunctionType)


def _is_pure_library(thing: object) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).split(".")[0] in _PURE_LIBRARIES and thing is not np.ndarray


def _changes_nothing_outside(node: Any, passed_over: Any, seen: set[CodeType]) -> bool:
    """Globals, closures, files and logs are not restored, so code that names one that can change is not run twice."""
    if type(node) in ATOMS or isinstance(node, (passed_over, np.ufunc)):
        return True
    if isinstance(node, _IMMUTABLE):
        inside = node if isinstance(node, tuple) else ()
        return all(_changes_nothing_outside(item, passed_over, seen) for item in inside)
    if isinstance(node, MethodType):
        return all(_changes_nothing_outside(part, passed_over, seen) for part in (node.__self__, node.__func__))
    if isinstance(node, type):
        return _is_pure_library(node) or issubclass(node, passed_over) or node.__module__ == "builtins"
    if isinstance(node, (ModuleType, BuiltinFunctionType)):
        return _is_pure_library(node)
    if not isinstance(node, FunctionType):
        return False
    node = getattr(node, "__wrapped__", node)
    if _is_pure_library(node) or not isinstance(node, FunctionType) or node.__code__ in seen:
        return True
    seen.add(node.__code__)
    names = set(_names_in(node.__code__))
    outside = [node.__globals__[name] for name in names if name in node.__globals__]
    outside += [cell.cell_contents for cell in node.__closure__ or ()]
    return not names & _IMPURE_BUILTINS and all(_changes_nothing_outside(each, passed_over, seen) for each in outside)


def _names_in(code: CodeType) -> Iterator[str]:
    """A name that the code rebinds outside itself is given as "globals"."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif instruction.opname == "STORE_GLOBAL" or (
            instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        ):
            yield "globals"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)

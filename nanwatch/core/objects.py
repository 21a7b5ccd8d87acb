"""Saves and restores the Python objects that a user's `forward` may change: containers, generators, plain objects.

A restore writes only what has changed, and goes around the methods of a subclass. So it leaves a read-only mapping
whole, and does not disturb another thread that reads the object.
"""

from __future__ import annotations

import functools
import operator
import random
from collections import OrderedDict, deque
from types import SimpleNamespace
from typing import Any, Callable, Iterable, Iterator

import numpy as np

from .trees import ATOMS, fields_of

Restore = Callable[[], None]

CONTAINERS = (list, dict, set, deque)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BASES = (OrderedDict, dict, list, set, deque, bytearray)
_SHARED_LIBRARIES = frozenset({"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "nanwatch"})
_MAX_OBJECTS = 100_000
_MISSING = object()


def saved(node: Any) -> Restore | None:
    """Make a function that makes `node` again what it is now, one level deep. None if its type is not known."""
    if isinstance(node, dict):
        return functools.partial(restore_mapping, node, dict(_base_of(node).items(node)))
    if isinstance(node, _BASES):
        return functools.partial(_restore_items, node, list(_base_of(node).__iter__(node)))
    if isinstance(node, np.random.Generator):
        return functools.partial(setattr, node.bit_generator, "state", node.bit_generator.state)
    if isinstance(node, np.random.RandomState):
        return functools.partial(node.set_state, node.get_state(legacy=False))
    if isinstance(node, random.Random) and not isinstance(node, random.SystemRandom):
        return functools.partial(node.setstate, node.getstate())
    return None


def saved_attributes(node: Any) -> Restore | None:
    """Make a function that puts back an object's attributes. None if it is no ordinary object."""
    if not has_own_attributes(node):
        return None
    return functools.partial(_restore_attributes, node, fields_of(node))


def saved_array(array: np.ndarray) -> Restore:
    """Make a function that puts back an array's values."""
    return functools.partial(_restore_array, array, array.copy())


def locked_array(array: np.ndarray) -> Restore:
    """Make an array read-only, in place of a copy. Returns the function that makes it writable again."""
    array.flags.writeable = False
    return functools.partial(array.setflags, write=True)


def _base_of(container: Any) -> Any:
    return next(base for base in _BASES if isinstance(container, base))


def restore_mapping(mapping: dict, earlier: dict) -> None:
    base = _base_of(mapping)
    for key in list(base.keys(mapping)):
        if key not in earlier:
            base.__delitem__(mapping, key)
    if not _are_the_same(list(base.keys(mapping)), list(earlier)[: base.__len__(mapping)]):  # the order has changed
        base.clear(mapping)
    for key, value in earlier.items():
        if base.get(mapping, key, _MISSING) is not value:
            base.__setitem__(mapping, key, value)


def _restore_items(container: Any, earlier: list[Any]) -> None:
    base = _base_of(container)
    if _are_the_same(list(base.__iter__(container)), earlier):
        return
    base.clear(container)
    if base is set:
        base.update(container, earlier)
    else:
        base.extend(container, earlier)


def _restore_attributes(node: Any, earlier: dict[str, Any]) -> None:
    now = fields_of(node)
    for name in now.keys() - earlier.keys():
        object.__delattr__(node, name)
    for name, value in earlier.items():
        if now.get(name, _MISSING) is not value:
            object.__setattr__(node, name, value)


def _restore_array(array: np.ndarray, earlier: np.ndarray) -> None:
    if array.dtype.hasobject or not np.array_equal(array, earlier):
        np.copyto(array, earlier)


def _are_the_same(these: list[Any], those: list[Any]) -> bool:
    """Compare by identity, since `==` on a tensor would run an op."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def has_own_attributes(node: object) -> bool:
    """Whether it keeps its state in attributes that no other code relies on, as it does on a logger's or a lock's."""
    cls = type(node)
    if cls.__module__.partition(".")[0] in _SHARED_LIBRARIES or hasattr(cls, "__del__"):
        return False
    if isinstance(node, (*CONTAINERS, SimpleNamespace)):
        return hasattr(node, "__dict__")
    return cls.__new__ is object.__new__ and cls is not object


def contents_of(node: Any) -> list[Any]:
    """List what a container holds, and what an ordinary object has in its attributes."""
    contents: list[Any] = []
    if isinstance(node, dict):
        contents += _base_of(node).values(node)
    elif isinstance(node, CONTAINERS):
        contents += _base_of(node).__iter__(node)
    elif isinstance(node, tuple):
        contents += node
    is_paddles = type(node).__module__.startswith("paddle.")
    is_metric = type(node).__module__.startswith("paddle.metric")
    if has_own_attributes(node) and (is_metric or not is_paddles):
        contents += fields_of(node).values()
    return contents


def reachable(roots: Iterable[Any], passed_over: Any) -> Iterator[Any]:
    """Find the objects that hang from `roots` through containers and attributes, but for instances of `passed_over`."""
    pending = list(roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        node = pending.pop()
        if type(node) in ATOMS or isinstance(node, passed_over) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += contents_of(node)

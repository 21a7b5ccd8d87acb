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
_BUILTIN_BASES = (OrderedDict, dict, list, set, deque, bytearray)  # a subclass comes before its base
# Other code relies on the state of these libraries' objects, such as a logger or a lock, so it is never restored.
_SHARED_LIBRARIES = frozenset({"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "nanwatch"})
_MAX_OBJECTS = 100_000
_MISSING = object()


def saved(node: Any) -> Restore | None:
    """Return a function that makes `node` again what it is now, one level deep. None if its type is not known."""
    if isinstance(node, dict):
        entries = dict(_builtin_base_of(node).items(node))
        return functools.partial(restore_mapping, node, entries)
    if isinstance(node, _BUILTIN_BASES):
        elements = list(_builtin_base_of(node).__iter__(node))
        return functools.partial(_restore_elements, node, elements)
    if isinstance(node, np.random.Generator):
        return functools.partial(setattr, node.bit_generator, "state", node.bit_generator.state)
    if isinstance(node, np.random.RandomState):
        return functools.partial(node.set_state, node.get_state(legacy=False))
    if isinstance(node, random.Random) and not isinstance(node, random.SystemRandom):
        return functools.partial(node.setstate, node.getstate())
    return None


def saved_attributes(node: Any) -> Restore | None:
    """Return a function that puts back an object's attributes. None if it is not an ordinary object."""
    if not _is_ordinary_object(node):
        return None
    return functools.partial(_restore_attributes, node, fields_of(node))


def saved_array(array: np.ndarray) -> Restore:
    """Return a function that puts back an array's values."""
    return functools.partial(_restore_array, array, array.copy())


def locked_array(array: np.ndarray) -> Restore:
    """Make an array read-only, instead of copying it. Return the function that makes it writable again."""
    array.flags.writeable = False
    return functools.partial(array.setflags, write=True)


def _builtin_base_of(container: Any) -> Any:
    """Return the standard class whose methods read and write a container, even if its own class overrides them."""
    for base in _BUILTIN_BASES:
        if isinstance(container, base):
            return base
    raise TypeError(f"{type(container).__name__} is not a container")


def restore_mapping(mapping: dict, earlier: dict) -> None:
    """Give a dict the entries of `earlier`, in the same order."""
    base = _builtin_base_of(mapping)
    for key in list(base.keys(mapping)):
        if key not in earlier:
            base.__delitem__(mapping, key)
    # Missing keys are added at the end, so the remaining ones must be the first of the earlier ones.
    remaining_keys = list(base.keys(mapping))
    first_keys = list(earlier)[: len(remaining_keys)]
    if not _are_the_same(remaining_keys, first_keys):
        base.clear(mapping)
    for key, value in earlier.items():
        if base.get(mapping, key, _MISSING) is not value:
            base.__setitem__(mapping, key, value)


def _restore_elements(container: Any, earlier: list[Any]) -> None:
    base = _builtin_base_of(container)
    present = list(base.__iter__(container))
    if _are_the_same(present, earlier):
        return
    base.clear(container)
    if base is set:
        base.update(container, earlier)
    else:
        base.extend(container, earlier)


def _restore_attributes(node: Any, earlier: dict[str, Any]) -> None:
    present = fields_of(node)
    for name in present.keys() - earlier.keys():
        object.__delattr__(node, name)
    for name, value in earlier.items():
        if present.get(name, _MISSING) is not value:
            object.__setattr__(node, name, value)


def _restore_array(array: np.ndarray, earlier: np.ndarray) -> None:
    if array.dtype.hasobject or not np.array_equal(array, earlier):
        np.copyto(array, earlier)


def _are_the_same(these: list[Any], those: list[Any]) -> bool:
    """Compare two lists by the identity of their elements, since `==` on a tensor would run an op."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_ordinary_object(node: object) -> bool:
    """Return whether an object keeps its state in attributes that are safe to put back."""
    cls = type(node)
    library = cls.__module__.partition(".")[0]
    if library in _SHARED_LIBRARIES or hasattr(cls, "__del__"):
        return False
    if isinstance(node, (*CONTAINERS, SimpleNamespace)):
        return hasattr(node, "__dict__")
    return cls.__new__ is object.__new__ and cls is not object


def contents_of(node: Any) -> list[Any]:
    """List what a container holds, and what an ordinary object has in its attributes.

    Of Paddle's own objects, only the metrics are entered.
    """
    contents: list[Any] = []
    if isinstance(node, dict):
        contents += _builtin_base_of(node).values(node)
    elif isinstance(node, CONTAINERS):
        contents += _builtin_base_of(node).__iter__(node)
    elif isinstance(node, tuple):
        contents += node
    module = type(node).__module__
    is_internal_to_paddle = module.startswith("paddle.") and not module.startswith("paddle.metric")
    if _is_ordinary_object(node) and not is_internal_to_paddle:
        contents += fields_of(node).values()
    return contents


def reachable(roots: Iterable[Any], passed_over: Any) -> Iterator[Any]:
    """Yield the objects that `roots` reach through containers and attributes, except instances of `passed_over`."""
    pending = list(roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        node = pending.pop()
        if type(node) in ATOMS or isinstance(node, passed_over) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += contents_of(node)

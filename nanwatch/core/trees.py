"""Walks the nested containers that arguments and outputs come in.

`objects` is how many levels of ordinary objects a walk enters as well, such as a distribution, a graph or a cache.
"""

from __future__ import annotations

import copy
import copyreg
from collections import UserDict, deque
from types import MappingProxyType, SimpleNamespace
from typing import Any, Callable, Iterable, Iterator

from .interruptions import is_interruption

ATOMS = frozenset({int, float, bool, str, bytes, type(None), slice})
_SEQUENCES, _MAPPINGS = (list, tuple, deque), (dict, UserDict, MappingProxyType)
MAX_DEPTH = 12  # also ends the walk of a container that holds itself
_MAX_FIELD_LENGTH = 1024  # an object's longer container is a vocabulary or a log, and too slow to walk at each call


def is_plain_object(node: object) -> bool:
    """Whether all that there is to it lies in its attributes, so that a copy of those is a copy of it."""
    cls = type(node)
    return cls.__new__ is object.__new__ and cls is not object and not callable(node) and not hasattr(cls, "__del__")


def fields_of(node: object) -> dict[str, Any]:
    slots = copyreg._slotnames(type(node))  # type: ignore[attr-defined]
    return {**getattr(node, "__dict__", {}), **{name: getattr(node, name) for name in slots if hasattr(node, name)}}


def _is_record(node: object) -> bool:
    return isinstance(node, SimpleNamespace) or hasattr(type(node), "__dataclass_fields__")


def _is_long(node: object) -> bool:
    return isinstance(node, _SEQUENCES + _MAPPINGS) and len(node) > _MAX_FIELD_LENGTH


def _children(node: Any, objects: int) -> tuple[Iterable[tuple[Any, Any]], int]:
    """The keys and items of `node`, and the levels of objects that may be entered below it."""
    if isinstance(node, _SEQUENCES):
        return enumerate(node), objects
    if isinstance(node, _MAPPINGS):
        return node.items(), objects
    if _is_record(node):
        return fields_of(node).items(), objects
    if objects and is_plain_object(node):
        return [(name, item) for name, item in fields_of(node).items() if not _is_long(item)], objects - 1
    return (), 0


def leaves(node: Any, kind: Any, objects: int = 0, depth: int = MAX_DEPTH) -> list[Any]:
    """The instances of `kind` in `node`, in order."""
    if isinstance(node, kind):
        return [node]
    found: list[Any] = []
    if depth:
        children, objects = _children(node, objects)
        for _, item in children:
            if isinstance(item, kind):
                found.append(item)
            elif type(item) not in ATOMS:
                found += leaves(item, kind, objects, depth - 1)
    return found


def named_leaves(
    node: Any, kind: Any, path: str, objects: int = 0, depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Like `leaves`, with the Python expression that reaches each one from `path`."""
    if isinstance(node, kind):
        yield path, node
    elif depth:
        form = "{}[{!r}]" if isinstance(node, _SEQUENCES + _MAPPINGS) else "{}.{}"
        children, objects = _children(node, objects)
        for key, item in children:
            yield from named_leaves(item, kind, form.format(path, key), objects, depth - 1)


def substitute(node: Any, kind: Any, change: Callable[[Any], Any], objects: int = 0, depth: int = MAX_DEPTH) -> Any:
    """A copy of the containers in `node`, with `change` applied to each instance of `kind`."""
    cls = type(node)
    if cls in ATOMS:
        return node
    if isinstance(node, kind):
        return change(node)
    if not depth:
        return node
    if cls is tuple or cls is list:
        return cls(
            [item if type(item) in ATOMS else substitute(item, kind, change, objects, depth - 1) for item in node]
        )
    children, objects = _children(node, objects)
    items = {key: substitute(item, kind, change, objects, depth - 1) for key, item in children}
    if cls is dict:
        return items
    if not items and not isinstance(node, _SEQUENCES + _MAPPINGS):
        return node
    try:
        return _rebuild(node, items)
    except Exception as error:  # a read-only container may refuse in any way
        if is_interruption(error):
            raise
        return node


def _rebuild(node: Any, items: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return node._make(items.values()) if hasattr(node, "_make") else node
    if isinstance(node, MappingProxyType):
        return MappingProxyType(items)
    if isinstance(node, _SEQUENCES + _MAPPINGS):
        container: Any = copy.copy(node)
        for key, item in items.items():
            container[key] = item
        return container
    cls: Any = type(node)
    duplicate = cls.__new__(cls)
    for name, item in {**fields_of(node), **items}.items():
        object.__setattr__(duplicate, name, item)
    return duplicate

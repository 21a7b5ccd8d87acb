"""Walks the nested containers that arguments and outputs come in.

In each function, `objects` is how many levels of ordinary objects the walk enters as well, such as a distribution, a
graph or a cache. `depth` is how many levels it enters in all.
"""

from __future__ import annotations

import copy
import copyreg
from collections import UserDict, deque
from types import MappingProxyType, SimpleNamespace
from typing import Any, Callable, Iterable, Iterator

from .interruptions import is_interruption

ATOMS = frozenset({int, float, bool, str, bytes, type(None), slice})  # the types that a walk never enters
MAX_DEPTH = 12  # also ends the walk of a container that holds itself

_SEQUENCES = (list, tuple, deque)
_MAPPINGS = (dict, UserDict, MappingProxyType)
_CONTAINERS = _SEQUENCES + _MAPPINGS
_MAX_FIELD_LENGTH = 1024  # an object's longer container is a vocabulary or a log, and too slow to walk at each call


def is_plain_object(node: object) -> bool:
    """Return whether all of an object's state is in its attributes, so that a copy of those is a copy of it."""
    cls = type(node)
    if cls is object or cls.__new__ is not object.__new__:
        return False
    return not callable(node) and not hasattr(cls, "__del__")


def fields_of(node: object) -> dict[str, Any]:
    """Return a new dict of an object's attributes, those in `__slots__` too."""
    fields = {**getattr(node, "__dict__", {})}
    for name in copyreg._slotnames(type(node)):  # type: ignore[attr-defined]
        if hasattr(node, name):
            fields[name] = getattr(node, name)
    return fields


def _is_record(node: object) -> bool:
    """Return whether an object only groups values, so that a walk enters it as it does a container."""
    return isinstance(node, SimpleNamespace) or hasattr(type(node), "__dataclass_fields__")


def _is_long(node: object) -> bool:
    return isinstance(node, _CONTAINERS) and len(node) > _MAX_FIELD_LENGTH


def _children(node: Any, objects: int) -> tuple[Iterable[tuple[Any, Any]], int]:
    """Return the keys and children of `node`, and the levels of objects that may be entered below it."""
    if isinstance(node, _SEQUENCES):
        return enumerate(node), objects
    if isinstance(node, _MAPPINGS):
        return node.items(), objects
    if _is_record(node):
        return fields_of(node).items(), objects
    if objects and is_plain_object(node):
        short_fields = [(name, child) for name, child in fields_of(node).items() if not _is_long(child)]
        return short_fields, objects - 1
    return (), 0


def leaves(node: Any, kind: Any, objects: int = 0, depth: int = MAX_DEPTH) -> list[Any]:
    """List the instances of `kind` in `node`, in order."""
    if isinstance(node, kind):
        return [node]
    if not depth:
        return []
    found = []
    children, objects_below = _children(node, objects)
    for _, child in children:
        if isinstance(child, kind):
            found.append(child)
        elif type(child) not in ATOMS:
            found += leaves(child, kind, objects_below, depth - 1)
    return found


def named_leaves(
    node: Any, kind: Any, path: str, objects: int = 0, depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yield each instance of `kind` in `node`, after the Python expression that reaches it from `path`."""
    if isinstance(node, kind):
        yield path, node
        return
    if not depth:
        return
    is_container = isinstance(node, _CONTAINERS)
    children, objects_below = _children(node, objects)
    for key, child in children:
        if is_container:
            child_path = f"{path}[{key!r}]"
        else:
            child_path = f"{path}.{key}"
        yield from named_leaves(child, kind, child_path, objects_below, depth - 1)


def substitute(node: Any, kind: Any, change: Callable[[Any], Any], objects: int = 0, depth: int = MAX_DEPTH) -> Any:
    """Return a copy of the containers in `node`, with `change` applied to each instance of `kind`.

    A container that cannot be copied is returned as it is.
    """
    cls = type(node)
    if cls in ATOMS:
        return node
    if isinstance(node, kind):
        return change(node)
    if not depth:
        return node
    if cls is tuple or cls is list:  # the usual case, which runs for the arguments of every recorded op
        elements = []
        for element in node:
            if type(element) in ATOMS:
                elements.append(element)
            else:
                elements.append(substitute(element, kind, change, objects, depth - 1))
        return cls(elements)
    children, objects_below = _children(node, objects)
    new_children = {key: substitute(child, kind, change, objects_below, depth - 1) for key, child in children}
    if cls is dict:
        return new_children
    if not new_children and not isinstance(node, _CONTAINERS):
        return node
    try:
        return _rebuild(node, new_children)
    except Exception as error:  # a read-only container may refuse in any way
        if is_interruption(error):
            raise
        return node


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of a container or an object, with these children in place of its own."""
    if isinstance(node, tuple):
        if hasattr(node, "_make"):  # a named tuple
            return node._make(children.values())
        return node
    if isinstance(node, MappingProxyType):
        return MappingProxyType(children)
    if isinstance(node, _CONTAINERS):
        container: Any = copy.copy(node)
        for key, child in children.items():
            container[key] = child
        return container
    cls: Any = type(node)
    duplicate = cls.__new__(cls)
    fields = {**fields_of(node), **children}
    for name, value in fields.items():
        object.__setattr__(duplicate, name, value)
    return duplicate

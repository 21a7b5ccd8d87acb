"""Walks the nested containers that arguments and outputs come in."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import UserDict
from types import SimpleNamespace
from typing import Any, Callable, Iterator

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), slice})
_MAX_DEPTH = 12  # also ends the walk of a container that holds itself


def _is_record(node: Any) -> bool:
    return isinstance(node, SimpleNamespace) or (
        hasattr(type(node), "__dataclass_fields__") and hasattr(node, "__dict__")
    )


def leaves(node: Any, kind: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """The instances of `kind` in `node`, in order."""
    if isinstance(node, kind):
        return [node]
    found = []
    for _, item in _children(node) if depth else ():
        if isinstance(item, kind):
            found.append(item)
        elif type(item) not in _ATOMS:
            found += leaves(item, kind, depth - 1)
    return found


def named_leaves(node: Any, kind: Any, path: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Like `leaves`, with the Python expression that reaches each one from `path`."""
    if isinstance(node, kind):
        yield path, node
    elif depth:
        attributes = not isinstance(node, dict) and _is_record(node)
        for key, item in _children(node):
            yield from named_leaves(item, kind, f"{path}.{key}" if attributes else f"{path}[{key!r}]", depth - 1)


def holds_objects(node: Any, depth: int = _MAX_DEPTH) -> bool:
    """Whether there is an object with attributes of its own in it, which `substitute` cannot copy."""
    if isinstance(node, (list, tuple, dict, UserDict)) or _is_record(node):
        return bool(depth) and any(holds_objects(item, depth - 1) for _, item in _children(node))
    return bool(getattr(node, "__dict__", None)) and not callable(node) and not isinstance(node, enum.Enum)


def _children(node: Any) -> Any:
    if isinstance(node, (list, tuple)):
        return enumerate(node)
    if isinstance(node, (dict, UserDict)):
        return node.items()
    return vars(node).items() if _is_record(node) else ()


def substitute(node: Any, kind: Any, change: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
    """A copy of the containers in `node`, with `change` applied to each instance of `kind`."""
    cls = type(node)
    if cls in _ATOMS:
        return node
    if isinstance(node, kind):
        return change(node)
    if not depth:
        return node
    if cls is tuple or cls is list:
        return cls([item if type(item) in _ATOMS else substitute(item, kind, change, depth - 1) for item in node])
    if cls is dict:
        return {key: substitute(item, kind, change, depth - 1) for key, item in node.items()}
    items = {key: substitute(item, kind, change, depth - 1) for key, item in _children(node)}
    try:
        return _rebuild(node, items) if items else node
    except (TypeError, AttributeError, KeyError, dataclasses.FrozenInstanceError):
        return node


def _rebuild(node: Any, items: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return node._make(items.values()) if hasattr(node, "_make") else node
    duplicate = copy.copy(node)
    if isinstance(node, (list, dict, UserDict)):
        for key, item in items.items():
            duplicate[key] = item
    else:
        vars(duplicate).update(items)
    return duplicate

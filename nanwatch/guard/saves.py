"""Finds a watched model's state in what is about to be saved."""

from __future__ import annotations

import os
from typing import Any, Iterator, Sequence

import numpy as np

from ..capture.inventory import Inventory, Item, present
from ..capture.record import Group, Sink
from ..core.arrays import Array, from_bfloat16
from ..framework import tensors
from ..framework.tensors import Tensor
from .weights import parameter_finder

_MAX_DEPTH = 6


def entries_in(node: Any, key: Any = None, depth: int = _MAX_DEPTH) -> Iterator[tuple[Any, Tensor | np.ndarray]]:
    """Each tensor or array, with the key that it is saved under."""
    if isinstance(node, (Tensor, np.ndarray)):
        yield key, node
    elif depth and isinstance(node, dict):
        for inner, item in node.items():
            yield from entries_in(item, inner, depth - 1)
    elif depth and isinstance(node, (list, tuple)):
        for item in node:
            yield from entries_in(item, None, depth - 1)


def watched_state(content: Any, inventories: Sequence[Inventory]) -> list[Group]:
    """The parts of `content` that are a watched model's or its optimizer's state, or copies of it such as an EMA.

    Anything else is the user's own business: predictions, metrics and gradients may hold NaN.
    """
    entries, groups = list(entries_in(content)), []
    for inventory in inventories:
        items, found = present([*inventory.parameters, *inventory.state])
        by_identity, by_name = dict(zip(map(id, found), items)), {item.name: item for item in items}
        parameter_behind = parameter_finder(inventory)
        state, moments = [], []
        for key, value in entries:
            item = by_identity.get(id(value)) or by_name.get(key)
            if item is not None and list(value.shape) == list(item.fetch().shape):
                state += [] if _is_gradient(value, item) else [(item, as_tensor(value))]
            elif isinstance(key, str) and (item := parameter_behind(key)) and not _is_gradient(value, item):
                moments.append((key, as_tensor(value)))
        groups.append(Group(Sink.STATE, [each for _, each in state], inventory, [item for item, _ in state]))
        groups.append(
            Group(Sink.OPTIMIZER, [each for _, each in moments], inventory, names=[key for key, _ in moments])
        )
    return [group for group in groups if group.tensors]


def _is_gradient(value: Tensor | np.ndarray, item: Item) -> bool:
    """Gradients are saved under their weights' names, to be looked at. Only a non-finite one needs telling apart."""
    gradient = None if item.is_buffer or value is item.fetch() else tensors.gradient_of(item.fetch())
    if gradient is None or list(gradient.shape) != list(value.shape):
        return False
    saved = _on_host(value)
    if not saved.is_float or not saved.bad().any():
        return False
    is_the_weight = np.array_equal(saved.data, tensors.to_host(item.fetch()).data, equal_nan=True)
    return not is_the_weight and np.array_equal(saved.data, tensors.to_host(gradient).data, equal_nan=True)


def _on_host(value: Tensor | np.ndarray) -> Array:
    if isinstance(value, Tensor):
        return tensors.to_host(value)
    return Array(from_bfloat16(value), "bfloat16") if value.dtype == np.uint16 else Array(value, value.dtype.name)


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """A finite array is not worth a copy, and stands as an empty tensor."""
    if isinstance(value, Tensor):
        return value
    array = _on_host(value)
    return tensors.from_host(array, "cpu") if array.is_float and array.bad().any() else Tensor()


def holds_weights(group: Group) -> bool:
    first = next(iter(group.inventory.parameters), None) if group.inventory else None
    return any(item is first for item in group.items)


def path_of(target: Any) -> str | None:
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, (str, os.PathLike)) else None

"""Finds a watched model's state in what is about to be saved."""

from __future__ import annotations

import os
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, Container, Iterator, Mapping, Sequence, Tuple, Union

import numpy as np

from ..capture.inventory import Inventory, TensorSlot, bound_tensors
from ..capture.record import ScanGroup, TensorRole
from ..core.arrays import Array, from_bfloat16
from ..core.trees import ATOMS, fields_of, is_plain_object
from ..framework import tensors
from ..framework.tensors import Tensor
from .weights import parameter_finder

_MAX_DEPTH = 6

SavedEntry = Tuple[Any, Union[Tensor, np.ndarray]]  # a key, and what is saved under it


def entries_in(node: Any, key: Any = None, depth: int = _MAX_DEPTH) -> Iterator[SavedEntry]:
    """Find each tensor or array, with the key that it is saved under.

    One inside an object, such as a flex checkpoint's `ShardedWeight`, goes by the key of that object.
    """
    if isinstance(node, (Tensor, np.ndarray)):
        yield key, node
    elif not depth or type(node) in ATOMS:
        return
    elif isinstance(node, Mapping):
        for inner, value in node.items():
            yield from entries_in(value, inner, depth - 1)
    elif isinstance(node, (list, tuple)):
        for value in node:
            yield from entries_in(value, None, depth - 1)
    elif is_plain_object(node) or isinstance(node, SimpleNamespace):
        for value in fields_of(node).values():
            yield from entries_in(value, key, depth - 1)


def watched_state(entries: Sequence[SavedEntry], inventory: Inventory, moments_at: Container[int]) -> list[ScanGroup]:
    """Pick out what is a model's state or its optimizers', or a copy of it such as an EMA.

    `moments_at` holds the storages of its optimizers' state. Anything else is the user's own business: predictions,
    metrics and gradients may hold NaN.
    """
    slots, found = bound_tensors([*inventory.parameters, *inventory.state])
    by_identity = dict(zip(map(id, found), slots))
    by_name = {slot.name: slot for slot in slots}
    by_shape = defaultdict(list)
    for each, tensor in zip(slots, found):
        by_shape[tuple(tensor.shape)].append(each)
    parameter_behind = parameter_finder(inventory)
    state: list[tuple[TensorSlot, Tensor]] = []
    named: dict[TensorRole, list[tuple[str, Tensor]]] = {TensorRole.WEIGHT: [], TensorRole.OPTIMIZER: []}
    for key, value in entries:
        slot = by_identity.get(id(value)) or _item_named(key, value, by_name)
        if slot is not None:
            if not _is_gradient(value, slot):
                state.append((slot, as_tensor(value)))
            continue
        slot = parameter_behind(key) if isinstance(key, str) else None
        if slot is not None and _is_gradient(value, slot):
            continue
        if slot is not None and key == slot.fetch().name:  # a master weight
            named[TensorRole.WEIGHT].append((key, as_tensor(value)))
        elif slot is not None or (isinstance(value, Tensor) and tensors.storage(value) in moments_at):
            named[TensorRole.OPTIMIZER].append((str(key), as_tensor(value)))
        else:
            state += [(twin, as_tensor(value)) for twin in _harmed_twins(value, by_shape[tuple(value.shape)])]
    groups = [ScanGroup(TensorRole.STATE, [each for _, each in state], inventory, [slot for slot, _ in state])]
    for role, pairs in named.items():
        groups.append(ScanGroup(role, [each for _, each in pairs], inventory, names=[key for key, _ in pairs]))
    return [group for group in groups if group.tensors]


def _item_named(key: Any, value: Tensor | np.ndarray, by_name: Mapping[str, TensorSlot]) -> TensorSlot | None:
    """Find the item that a copy is saved as. Its name may have a prefix, such as that of a wrapper around the model."""
    name = key if isinstance(key, str) else ""
    while name:
        slot = by_name.get(name)
        if slot is not None and list(value.shape) == list(slot.fetch().shape):
            return slot
        name = name.partition(".")[2]
    return None


def _harmed_twins(value: Tensor | np.ndarray, candidates: Sequence[TensorSlot]) -> list[TensorSlot]:
    """List the items that a non-finite value equals. That finds a copy which is saved under any name, or none."""
    if not candidates:
        return []
    saved = _on_host(value)
    if not saved.is_float or not saved.bad().any():
        return []
    return [slot for slot in candidates if _are_equal(saved, slot.fetch())]


def _are_equal(saved: Array, tensor: Tensor) -> bool:
    return np.array_equal(saved.data, tensors.to_host(tensor).data, equal_nan=True)


def _is_gradient(value: Tensor | np.ndarray, slot: TensorSlot) -> bool:
    """Gradients are saved under their weights' names, to be looked at. Only a non-finite one needs telling apart."""
    gradient = None if slot.is_buffer or value is slot.fetch() else tensors.gradient_of(slot.fetch())
    if gradient is None or list(gradient.shape) != list(value.shape):
        return False
    saved = _on_host(value)
    if not saved.is_float or not saved.bad().any():
        return False
    return not _are_equal(saved, slot.fetch()) and _are_equal(saved, gradient)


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


def holds_weights(group: ScanGroup) -> bool:
    first = next(iter(group.inventory.parameters), None) if group.inventory else None
    return any(slot is first for slot in group.slots)


def path_of(target: Any) -> str | None:
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, (str, os.PathLike)) else None

"""Finds a watched model's state in what is about to be saved."""

from __future__ import annotations

import os
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, Container, Iterator, Mapping, Sequence, Tuple, Union

import numpy as np

from ..capture.inventory import Inventory, TensorSlot, bound_tensors
from ..capture.record import ScanGroup, TensorRole
from ..capture.registry import Registry
from ..core.arrays import Array, from_bfloat16
from ..core.trees import ATOMS, fields_of, is_plain_object
from ..framework import tensors
from ..framework.tensors import Tensor
from .optimizer_state import ParameterFinder

_MAX_DEPTH = 6

SavedValue = Union[Tensor, np.ndarray]
SavedEntry = Tuple[Any, SavedValue]  # a key, and what is saved under it


def entries_in(node: Any, key: Any = None, depth: int = _MAX_DEPTH) -> Iterator[SavedEntry]:
    """Find each tensor or array, with the key that it is saved under.

    One inside an object, such as a flex checkpoint's `ShardedWeight`, goes by the key of that object.
    """
    if isinstance(node, (Tensor, np.ndarray)):
        yield key, node
    elif depth == 0 or type(node) in ATOMS:
        return
    elif isinstance(node, Mapping):
        for inner_key, value in node.items():
            yield from entries_in(value, inner_key, depth - 1)
    elif isinstance(node, (list, tuple)):
        for value in node:
            yield from entries_in(value, None, depth - 1)
    elif is_plain_object(node) or isinstance(node, SimpleNamespace):
        for value in fields_of(node).values():
            yield from entries_in(value, key, depth - 1)


def without_other_models(entries: Sequence[SavedEntry], inventory: Inventory, registry: Registry) -> list[SavedEntry]:
    """Leave out the tensors of other watched models. A teacher's weights are no copy of its student's."""
    own = {id(slot.fetch()) for slot in inventory.slots}
    return [(key, value) for key, value in entries if id(value) in own or registry.slot_of(value) is None]


def watched_state(entries: Sequence[SavedEntry], inventory: Inventory, moments_at: Container[int]) -> list[ScanGroup]:
    """Pick out what is a model's state or its optimizers', or a copy of it such as an EMA.

    `moments_at` holds the storages of its optimizers' state. Anything else is the user's own business: predictions,
    metrics and gradients may hold NaN.
    """
    sorter = _Sorter(inventory, moments_at)
    for key, value in entries:
        sorter.add(key, value)
    return sorter.groups()


class _Sorter:
    """Sorts saved values into one model's state, its master weights, its moments, and the rest."""

    def __init__(self, inventory: Inventory, moments_at: Container[int]) -> None:
        self._inventory = inventory
        self._moments_at = moments_at
        self._parameters = ParameterFinder(inventory)
        self._by_identity: dict[int, TensorSlot] = {}
        self._by_name: dict[str, TensorSlot] = {}
        self._by_shape: defaultdict[tuple, list[TensorSlot]] = defaultdict(list)
        for slot, tensor in zip(*bound_tensors([*inventory.parameters, *inventory.state])):
            self._by_identity[id(tensor)] = slot
            self._by_name[slot.name] = slot
            self._by_shape[tuple(tensor.shape)].append(slot)
        self._state: list[tuple[TensorSlot, SavedValue]] = []
        self._masters: list[SavedEntry] = []
        self._moments: list[SavedEntry] = []

    def add(self, key: Any, value: SavedValue) -> None:
        slot = self._by_identity.get(id(value)) or self._slot_named(key, value)
        if slot is not None:
            if not _is_gradient(value, slot):
                self._state.append((slot, value))
            return
        if isinstance(key, str):
            slot = self._parameters.find(key)
        if slot is not None and _is_gradient(value, slot):
            return
        if slot is not None and key == slot.fetch().name:
            self._masters.append((key, value))
        elif slot is not None or (isinstance(value, Tensor) and tensors.storage(value) in self._moments_at):
            self._moments.append((key, value))
        else:
            for twin in _harmed_twins(value, self._by_shape[tuple(value.shape)]):
                self._state.append((twin, value))

    def groups(self) -> list[ScanGroup]:
        slots = [slot for slot, _ in self._state]
        state = [_as_tensor(value) for _, value in self._state]
        groups = [
            ScanGroup(TensorRole.STATE, state, self._inventory, slots),
            self._named_group(TensorRole.WEIGHT, self._masters),
            self._named_group(TensorRole.OPTIMIZER, self._moments),
        ]
        return [group for group in groups if group.tensors]

    def _named_group(self, role: TensorRole, entries: Sequence[SavedEntry]) -> ScanGroup:
        values = [_as_tensor(value) for _, value in entries]
        return ScanGroup(role, values, self._inventory, names=[str(key) for key, _ in entries])

    def _slot_named(self, key: Any, value: SavedValue) -> TensorSlot | None:
        """Find the slot that a copy is saved as. Its name may have a prefix, such as that of a wrapper."""
        if not isinstance(key, str):
            return None
        name = key
        while name:
            slot = self._by_name.get(name)
            if slot is not None and list(value.shape) == list(slot.fetch().shape):
                return slot
            name = name.partition(".")[2]
        return None


def _harmed_twins(value: SavedValue, candidates: Sequence[TensorSlot]) -> list[TensorSlot]:
    """List the slots that a non-finite value equals. That finds a copy which is saved under any name, or none."""
    if not candidates:
        return []
    saved = _on_host(value)
    if not _is_non_finite(saved):
        return []
    return [slot for slot in candidates if _are_equal(saved, slot.fetch())]


def _is_gradient(value: SavedValue, slot: TensorSlot) -> bool:
    """Return whether a value is a non-finite gradient. Users save those under the weights' names, to look at."""
    if slot.is_buffer or value is slot.fetch():
        return False
    saved = _on_host(value)
    if not _is_non_finite(saved):  # asked first, since a thread that saves copies must leave the gradients alone
        return False
    gradient = tensors.gradient_of(slot.fetch())
    if gradient is None or list(gradient.shape) != list(value.shape):
        return False
    return not _are_equal(saved, slot.fetch()) and _are_equal(saved, gradient)


def _is_non_finite(array: Array) -> bool:
    return array.is_float and bool(array.bad().any())


def _are_equal(saved: Array, tensor: Tensor) -> bool:
    return np.array_equal(saved.data, tensors.to_host(tensor).data, equal_nan=True)


def _on_host(value: SavedValue) -> Array:
    if isinstance(value, Tensor):
        return tensors.to_host(value)
    if value.dtype == np.uint16:  # this is how Paddle gives bfloat16 to NumPy
        return Array(from_bfloat16(value), "bfloat16")
    return Array(value, value.dtype.name)


def _as_tensor(value: SavedValue) -> Tensor:
    """Return a tensor to scan. A finite array is not worth a copy, so an empty tensor stands for it."""
    if isinstance(value, Tensor):
        return value
    array = _on_host(value)
    if _is_non_finite(array):
        return tensors.from_host(array, "cpu")
    return Tensor()


def holds_weights(group: ScanGroup) -> bool:
    """Return whether a saved group holds its model's first parameter, and so is the model's weights."""
    if group.inventory is None or not group.inventory.parameters:
        return False
    first = group.inventory.parameters[0]
    return any(slot is first for slot in group.slots)


def holds_whole_model(group: ScanGroup) -> bool:
    """Return whether a saved group holds its model's last parameter too. A saved backbone is no checkpoint."""
    if group.inventory is None or not holds_weights(group):
        return False
    last = group.inventory.own_parameters()[-1:]
    return all(any(slot is each for slot in group.slots) for each in last)


def path_of(target: Any) -> str | None:
    """Return the absolute path that a save goes to, or None for a stream."""
    if isinstance(target, (str, os.PathLike)):
        return os.path.abspath(os.fsdecode(target))
    return None

"""Copies the running statistics of layers that are not watched, such as a separate head or a teacher.

A bad batch poisons these as it does the model's. Each copy rides on the tape entry of the call's result, so it lives
as long as that work does, and an undo finds only those of its own step.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

from ..core.sites import user_site
from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.observers import MAX_LAYER_DEPTH, layer_calls_unobserved, unobserved
from ..framework.tensors import Tensor
from ..report.notices import suppress_internal_errors
from ..scan.choose import save_values
from .inventory import Inventory, TensorSlot, bound_tensors
from .registry import Registry
from .tape import clock


class UnwatchedState:
    """The statistics and saved buffers of an unwatched layer and all below it, from just before a call."""

    def __init__(self, layer: Layer, copied: Sequence[TensorSlot], too_large: Sequence[TensorSlot]) -> None:
        self.name, self.site, self.time = type(layer).__name__, user_site(), next(clock)
        self._owners = [slot.layer.ref for slot in (*copied, *too_large)]
        self.key = tuple(map(id, self._owners))  # the same for each call, though a new `Sequential` wraps it each time
        self.slots, self.tensors = bound_tensors(copied)
        self.restore_values = save_values(self.tensors)
        self._marks = [(slot, _mark_of(slot.fetch())) for slot in bound_tensors(too_large)[0]]

    @property
    def is_gone(self) -> bool:
        """As is a layer that was built for the one call."""
        return all(owner() is None for owner in self._owners)

    def restore(self) -> None:
        for slot, tensor in zip(self.slots, self.tensors):
            slot.holder[slot.key] = tensor
        self.restore_values()

    def changed_without_copy(self) -> list[Tensor]:
        return bound_tensors(slot for slot, mark in self._marks if _mark_of(slot.fetch()) != mark)[1]


def _mark_of(tensor: Tensor | None) -> tuple[int, int] | None:
    return None if tensor is None else (tensors.address(tensor), tensors.version(tensor))


class UnwatchedLayers:
    """One thread's calls of unwatched layers. `keep` is handed each copy, with the result of its call."""

    def __init__(self, registry: Registry, keep: Callable[[UnwatchedState, Any], None]) -> None:
        self.have_state = False
        self._registry, self._keep = registry, keep
        self._inventories: weakref.WeakKeyDictionary[Layer, Inventory] = weakref.WeakKeyDictionary()
        self._running: list[Inventory] = []
        self._depth = 0

    def call(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if self._depth == MAX_LAYER_DEPTH:
            with layer_calls_unobserved():
                return call(layer, *args, **kwargs)
        outer_depth = self._depth
        outer_count = len(self._running)
        state = result = None
        try:
            self._depth += 1
            if self._needs_copy(layer):
                with suppress_internal_errors("recorder"), unobserved():
                    self._running.append(self._inventory_of(layer))
                    state = self._copy(layer, self._running[-1])
            result = call(layer, *args, **kwargs)
        finally:
            self._depth = outer_depth
            del self._running[outer_count:]
            if state is not None:
                self.have_state = True
                with suppress_internal_errors("recorder"):
                    self._keep(state, result)
        return result

    def _needs_copy(self, layer: Layer) -> bool:
        """Whether it may have state, and no outer call has copied that."""
        if not (layers.sublayers_of(layer) or layers.parameters_of(layer) or layers.buffers_of(layer)):
            return False
        return not any(id(layer) in outer.layers for outer in self._running)

    def _inventory_of(self, layer: Layer) -> Inventory:
        inventory = self._inventories.get(layer)
        if inventory is None or inventory.scope_of(layer).is_stale(surely=False):
            inventory = self._inventories[layer] = Inventory(layer)
        return inventory

    def _copy(self, layer: Layer, inventory: Inventory) -> UnwatchedState | None:
        """The watched layers inside it have copies of their own."""
        slots = [slot for slot in inventory.state if _may_change(slot) and not self._registry.slot_of(slot.fetch())]
        if not slots:
            return None
        fitting = set(map(id, inventory.copied))
        copied = [slot for slot in slots if id(slot) in fitting]
        return UnwatchedState(layer, copied, [slot for slot in slots if id(slot) not in fitting])


def _may_change(slot: TensorSlot) -> bool:
    return slot.is_buffer or getattr(slot.layer.ref(), "training", False)

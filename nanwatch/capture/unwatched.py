"""Copies the running statistics of layers that are not watched, such as a separate head or a teacher.

A bad batch spoils these as it does the model's. Each copy is kept by the tape entry of the call's result. It thus lives
as long as that result does, and an undo finds only the copies of its own step.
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
from .clock import clock
from .inventory import Inventory, TensorSlot, bound_tensors
from .registry import Registry


class UnwatchedState:
    """Holds the statistics and saved buffers of an unwatched layer and all below it, from just before a call."""

    def __init__(self, layer: Layer, copied: Sequence[TensorSlot], too_large: Sequence[TensorSlot]) -> None:
        self.name = type(layer).__name__
        self.site = user_site()
        self.time = next(clock)
        self._owners = [slot.layer.ref for slot in (*copied, *too_large)]
        # The key is the same for each call of these layers, even if a new `Sequential` wraps them each time.
        self.key = tuple(map(id, self._owners))
        self.slots, self.tensors = bound_tensors(copied)
        self.restore_values = save_values(self.tensors)
        uncopied, _ = bound_tensors(too_large)
        self._fingerprints = [(slot, _fingerprint(slot.fetch())) for slot in uncopied]

    @property
    def is_gone(self) -> bool:
        """Return whether its layers have been freed, as is one that was built for a single call."""
        return all(owner() is None for owner in self._owners)

    def restore(self) -> None:
        """Bind the slots to their earlier tensors, and give those their earlier values."""
        for slot, tensor in zip(self.slots, self.tensors):
            slot.bind(tensor)
        self.restore_values()

    def changed_without_copy(self) -> list[Tensor]:
        """List the tensors that were too large to copy, and have changed since."""
        changed = [slot for slot, earlier in self._fingerprints if _fingerprint(slot.fetch()) != earlier]
        _, found = bound_tensors(changed)
        return found


def _fingerprint(tensor: Tensor | None) -> tuple[int, int] | None:
    """Return a value that changes when the tensor is written to or replaced."""
    if tensor is None:
        return None
    return tensors.address(tensor), tensors.version(tensor)


class UnwatchedLayers:
    """Makes one thread's calls of unwatched layers. It hands each copy to `keep`, with the result of its call."""

    def __init__(self, registry: Registry, keep: Callable[[UnwatchedState, Any], None]) -> None:
        self.have_state = False  # whether any of them has needed a copy
        self._registry = registry
        self._keep = keep
        self._inventories: weakref.WeakKeyDictionary[Layer, Inventory] = weakref.WeakKeyDictionary()
        self._running: list[Inventory] = []  # of the running calls whose state has been copied
        self._depth = 0

    def call(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        """Copy the layer's state, and then call the layer."""
        __tracebackhide__ = True
        if self._depth == MAX_LAYER_DEPTH:
            with layer_calls_unobserved():
                return call(layer, *args, **kwargs)
        outer_depth = self._depth
        outer_count = len(self._running)
        state = None
        result = None
        try:
            self._depth += 1
            if self._needs_copy(layer):
                with suppress_internal_errors("recorder"), unobserved():
                    inventory = self._inventory_of(layer)
                    self._running.append(inventory)
                    state = self._copy(layer, inventory)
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
        """Return whether the layer may have state that no outer call has copied."""
        if not (layers.sublayers_of(layer) or layers.parameters_of(layer) or layers.buffers_of(layer)):
            return False
        return not any(id(layer) in outer.layers for outer in self._running)

    def _inventory_of(self, layer: Layer) -> Inventory:
        inventory = self._inventories.get(layer)
        if inventory is None or inventory.scope_of(layer).is_stale(surely=False):
            inventory = Inventory(layer)
            self._inventories[layer] = inventory
        return inventory

    def _copy(self, layer: Layer, inventory: Inventory) -> UnwatchedState | None:
        """Copy the state that a call may change. Leave out the watched layers inside, which have their own copies."""
        slots = [slot for slot in inventory.state if _may_change(slot) and self._registry.slot_of(slot.fetch()) is None]
        if not slots:
            return None
        within_limit = set(map(id, inventory.copied_slots))
        copied = [slot for slot in slots if id(slot) in within_limit]
        too_large = [slot for slot in slots if id(slot) not in within_limit]
        return UnwatchedState(layer, copied, too_large)


def _may_change(slot: TensorSlot) -> bool:
    """Return whether a call may change this state. Statistics change only in training."""
    return slot.is_buffer or getattr(slot.layer.ref(), "training", False)

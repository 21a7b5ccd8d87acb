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
from ..report.notices import contained
from ..scan.choose import save_values
from .inventory import Inventory, Item, present
from .registry import Registry
from .tape import clock


class StrangerState:
    """The statistics and saved buffers of an unwatched layer and all below it, from just before a call."""

    def __init__(self, layer: Layer, copied: Sequence[Item], too_large: Sequence[Item]) -> None:
        self.name, self.site, self.time = type(layer).__name__, user_site(), next(clock)
        self._owners = [item.layer.ref for item in (*copied, *too_large)]
        self.key = tuple(map(id, self._owners))  # the same for each call, though a new `Sequential` wraps it each time
        self.items, self.tensors = present(copied)
        self.restore_values = save_values(self.tensors)
        self._marks = [(item, _mark_of(item.fetch())) for item in present(too_large)[0]]

    @property
    def is_gone(self) -> bool:
        """As is a layer that was built for the one call."""
        return all(owner() is None for owner in self._owners)

    def restore(self) -> None:
        for item, tensor in zip(self.items, self.tensors):
            item.holder[item.key] = tensor
        self.restore_values()

    def changed_without_copy(self) -> list[Tensor]:
        return present(item for item, mark in self._marks if _mark_of(item.fetch()) != mark)[1]


def _mark_of(tensor: Tensor | None) -> tuple[int, int] | None:
    return None if tensor is None else (tensors.address(tensor), tensors.version(tensor))


class Strangers:
    """One thread's calls of unwatched layers. `keep` is handed each copy, with the result of its call."""

    def __init__(self, registry: Registry, keep: Callable[[StrangerState, Any], None]) -> None:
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
                with contained("recorder"), unobserved():
                    self._running.append(self._inventory_of(layer))
                    state = self._copy(layer, self._running[-1])
            result = call(layer, *args, **kwargs)
        finally:
            self._depth = outer_depth
            del self._running[outer_count:]
            if state is not None:
                self.have_state = True
                with contained("recorder"):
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

    def _copy(self, layer: Layer, inventory: Inventory) -> StrangerState | None:
        """The watched layers inside it have copies of their own."""
        items = [item for item in inventory.state if _may_change(item) and not self._registry.item_of(item.fetch())]
        if not items:
            return None
        fitting = set(map(id, inventory.copied))
        copied = [item for item in items if id(item) in fitting]
        return StrangerState(layer, copied, [item for item in items if id(item) not in fitting])


def _may_change(item: Item) -> bool:
    return item.is_buffer or getattr(item.layer.ref(), "training", False)

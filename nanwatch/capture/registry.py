"""Which watched model each layer and tensor belongs to."""

from __future__ import annotations

import weakref
from types import CodeType
from typing import Callable, Iterable, Sequence

from ..framework import layers
from ..framework.layers import Layer
from ..framework.tensors import Tensor
from .inventory import Inventory, LayerInfo, TensorSlot
from .memory import MemoryMap
from .provenance import Provenance


class Registry:
    """An index of the inventories by id. Ids are reused, so every hit is checked against the object itself."""

    def __init__(self) -> None:
        self.inventories: list[Inventory] = []  # replaced and never changed: a finalizer may end a watch at any moment
        self.layers: dict[int, LayerInfo] = {}
        self.provenance = Provenance()  # where their tensors got their first values
        self.version = 0  # rises with each change
        self.on_weights: Callable[[Sequence[Tensor]], None] = lambda weights: None  # used with no layer call
        self._slots: dict[int, TensorSlot] = {}
        self._forwards: dict[CodeType, LayerInfo] = {}
        self._strangers: weakref.WeakKeyDictionary[Layer, bool] = weakref.WeakKeyDictionary()
        self._rebindings = 0
        self._memory: MemoryMap | None = None  # made when a step first needs it

    def report_weights_to(self, listener: Callable[[Sequence[Tensor]], None]) -> None:
        """Have the listener shown the weights that are used with no layer call."""
        self.on_weights = listener

    def add(self, inventory: Inventory) -> None:
        self.inventories = [*self.inventories, inventory]
        self._index(inventory)

    def remove(self, inventory: Inventory) -> None:
        self.inventories = [other for other in self.inventories if other is not inventory]
        self._index_afresh()

    def refresh(self, inventory: Inventory) -> None:
        inventory.refresh()
        self._index_afresh()

    def refresh_if_stale(self, inventory: Inventory, layer: Layer | None = None, surely: bool = False) -> None:
        """Take in the layers and tensors that `layer`, or else the whole model, has gained or lost."""
        layer = inventory.model() if layer is None else layer
        if layer is not None and inventory.scope_of(layer).is_stale(surely):
            self.refresh(inventory)

    def find(self, layer: Layer) -> LayerInfo | None:
        info = self.layers.get(id(layer))
        return info if info is not None and info.ref() is layer else None

    def find_new(self, layer: Layer, caller: Inventory | None = None) -> LayerInfo | None:
        """Look once for an unknown layer: a model may have gained it, or `caller` may keep it in a plain list."""
        if layer in self._strangers or (layers.is_builtin(layer) and not layer.parameters()):
            return None
        if caller is not None and (layer.parameters() or type(layer) not in self._strangers):
            self._strangers[type(layer)] = False  # one that is made anew at each call would cost a refresh each time
            self.refresh(caller)
        for inventory in self.inventories:
            self.refresh_if_stale(inventory, surely=True)
        info = self.find(layer)
        if info is None:
            self._strangers[layer] = any(map(self.find, layer.sublayers()))
        return info

    def holds_watched_layers(self, stranger: Layer) -> bool:
        return self._strangers.get(stranger, False)

    def model_running(self, code: CodeType) -> LayerInfo | None:
        """`model.forward(x)` is no layer call, so its ops are known by their code."""
        return self._forwards.get(code)

    def slot_of(self, tensor: Tensor) -> TensorSlot | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and slot.fetch() is tensor else None

    def slots_sharing(self, tensor: Tensor | None) -> list[TensorSlot]:
        """List the weights and buffers that a write to this tensor would change."""
        if tensor is None:
            return []
        slot = self.slot_of(tensor)
        if slot is not None:
            return [slot]
        memory = self._memory
        if memory is None:
            memory = self._memory = MemoryMap(
                each for inventory in self.inventories for each in inventory.slots if _is_kept(each)
            )
        return memory.sharing(tensor)

    def forget_addresses(self) -> None:
        """Have them asked for again, since tensors may have moved."""
        self._memory = None

    def owners_of(self, tensors: Iterable[Tensor]) -> list[Inventory]:
        return list({slot.layer.inventory: None for slot in map(self.slot_of, tensors) if slot is not None})

    def rebind(self, earlier: Tensor, later: Tensor) -> TensorSlot | None:
        """A buffer is about to be bound to another tensor. Returns it, if it is a watched model's."""
        slot = self.slot_of(earlier)
        if slot is not None:
            self._rebindings += 1
            if self._rebindings > len(self._slots):
                self.index_tensors()
            self._slots[id(later)] = slot
            if slot.is_state:
                self.forget_addresses()
        return slot

    def _index(self, inventory: Inventory) -> None:
        """A model inside another stays its own watch's."""
        self.version += 1
        self._strangers.clear()
        self.layers.update({key: info for key, info in inventory.layers.items() if not self.find(info.ref())})
        self._index_tensors(inventory)
        model = inventory.model()
        if model is not None and not layers.is_builtin(model) and hasattr(type(model).forward, "__code__"):
            self._forwards[type(model).forward.__code__] = inventory.layers[id(model)]

    def _index_tensors(self, inventory: Inventory) -> None:
        self.forget_addresses()
        self._slots.update({id(slot.fetch()): slot for slot in inventory.slots if not self.slot_of(slot.fetch())})

    def index_tensors(self) -> None:
        """Afresh, as after an undo that has bound buffers to their earlier tensors."""
        self._slots, self._rebindings = {}, 0
        for inventory in self.inventories:
            self._index_tensors(inventory)

    def _index_afresh(self) -> None:
        unwatched = dict(self._strangers)
        self.layers.clear()
        self._slots, self._forwards = {}, {}
        self.forget_addresses()
        for inventory in self.inventories:
            self._index(inventory)
        self._strangers.update({layer: holds for layer, holds in unwatched.items() if not self.find(layer)})


def _is_kept(slot: TensorSlot) -> bool:
    """Whether it lasts from step to step, unlike an activation that `forward` has left on an attribute."""
    tensor = slot.fetch()
    return tensor is not None and (not slot.is_buffer or tensor.stop_gradient)

"""Finds the watched model that a layer or a tensor belongs to."""

from __future__ import annotations

import weakref
from collections import Counter
from types import CodeType
from typing import Callable, Iterable, Iterator, Sequence

from ..core.threads import copy_of_shared
from ..framework import layers
from ..framework.layers import Layer
from ..framework.tensors import Tensor
from .inventory import Inventory, LayerInfo, TensorSlot
from .memory import MemoryMap
from .provenance import Provenance


class Registry:
    """Indexes the layers and tensors of all watched models by id.

    Python reuses ids, so every hit is checked against the object itself. A change to one model never takes out the
    entries of another, since another thread may be looking those up.
    """

    def __init__(self) -> None:
        # This list is replaced and never changed, because a finalizer may end a watch at any moment.
        self.inventories: list[Inventory] = []
        # This dict is changed and never replaced, because the hot path holds on to it.
        self.layers: dict[int, LayerInfo] = {}
        self.provenance = Provenance()
        self.version = 0  # rises with each change
        self.on_weights: Callable[[Sequence[Tensor]], None] = lambda weights: None  # see `report_weights_to`
        self._slots: dict[int, TensorSlot] = {}  # by the id of the tensor
        # The layers and layer classes that were looked for in vain. A value says whether it has watched sublayers.
        self._unwatched: weakref.WeakKeyDictionary[Layer, bool] = weakref.WeakKeyDictionary()
        self._rebindings: Counter[Inventory] = Counter()  # each has left a stale id in `_slots`
        self._memory: MemoryMap | None = None  # made when a step first needs it

    def report_weights_to(self, listener: Callable[[Sequence[Tensor]], None]) -> None:
        """Have the listener shown the weights that are used with no layer call."""
        self.on_weights = listener

    def add(self, inventory: Inventory) -> None:
        self.inventories = [*self.inventories, inventory]
        self._unwatched.clear()
        self._index(inventory)

    def remove(self, inventory: Inventory) -> None:
        self.inventories = [other for other in self.inventories if other is not inventory]
        self._index_again(inventory)

    def refresh(self, inventory: Inventory) -> None:
        """List a model's layers and tensors again, and index them."""
        inventory.refresh()
        self._index_again(inventory)

    def refresh_if_stale(self, inventory: Inventory, layer: Layer | None = None, surely: bool = False) -> None:
        """Refresh the inventory if `layer`, or else the whole model, has gained or lost layers or tensors."""
        if layer is None:
            layer = inventory.model()
        if layer is not None and inventory.scope_of(layer).is_stale(surely):
            self.refresh(inventory)

    def find(self, layer: Layer) -> LayerInfo | None:
        """Return the layer's info, if the layer is in the index."""
        info = self.layers.get(id(layer))
        if info is None or info.ref() is not layer:
            return None
        return info

    def find_new(self, layer: Layer, caller: Inventory | None = None) -> LayerInfo | None:
        """Look once for an unknown layer. A model may have gained it, or `caller` may keep it in a plain list."""
        if layer in self._unwatched:
            return None
        if layers.is_builtin(layer) and not layer.parameters():
            return None
        if caller is not None and (layer.parameters() or type(layer) not in self._unwatched):
            # Remember the class too: a layer that is made anew at each call would cost a refresh each time.
            self._unwatched[type(layer)] = False
            self.refresh(caller)
        for inventory in self.inventories:
            self.refresh_if_stale(inventory, surely=True)
        info = self.find(layer)
        if info is None:
            self._unwatched[layer] = any(self.find(sublayer) is not None for sublayer in layer.sublayers())
        return info

    def holds_watched_layers(self, unwatched: Layer) -> bool:
        """Return whether an unwatched layer, which `find_new` has looked for, has watched layers inside it."""
        return self._unwatched.get(unwatched, False)

    def model_running(self, code: CodeType) -> LayerInfo | None:
        """Return the model whose `forward` has this code.

        `model.forward(x)` is not a layer call, so only the code tells which model its ops belong to.
        """
        for inventory in reversed(self.inventories):
            model = inventory.model()
            if model is None or layers.is_builtin(model):
                continue
            if getattr(type(model).forward, "__code__", None) is code:
                return inventory.layers[id(model)]
        return None

    def slot_of(self, tensor: Tensor) -> TensorSlot | None:
        """Return the slot of a watched model that is bound to the tensor, if there is one."""
        slot = self._slots.get(id(tensor))
        if slot is None or slot.fetch() is not tensor:
            return None
        return slot

    def slots_sharing(self, tensor: Tensor | None) -> list[TensorSlot]:
        """List the weights and buffers that a write to this tensor would change."""
        if tensor is None:
            return []
        slot = self.slot_of(tensor)
        if slot is not None:
            return [slot]
        memory = self._memory  # another thread may forget the map at any moment
        if memory is None:
            memory = MemoryMap(self._lasting_slots())
            self._memory = memory
        return memory.sharing(tensor)

    def _lasting_slots(self) -> Iterator[TensorSlot]:
        """Yield the slots whose tensors last from step to step. An activation that `forward` has stored does not."""
        for inventory in self.inventories:
            for slot in inventory.slots:
                tensor = slot.fetch()
                if tensor is not None and (not slot.is_buffer or tensor.stop_gradient):
                    yield slot

    def forget_addresses(self) -> None:
        """Ask for the tensors' addresses again when they are next needed, since the tensors may have moved."""
        self._memory = None

    def owners_of(self, tensors: Iterable[Tensor]) -> list[Inventory]:
        """List the models that hold any of the tensors, each once."""
        slots = map(self.slot_of, tensors)
        owners = {slot.layer.inventory: None for slot in slots if slot is not None}
        return list(owners)

    def rebind(self, earlier: Tensor, later: Tensor) -> TensorSlot | None:
        """Note that a buffer is about to be bound to another tensor. Return its slot, if it is a watched model's."""
        slot = self.slot_of(earlier)
        if slot is None:
            return None
        inventory = slot.layer.inventory
        self._rebindings[inventory] += 1
        if self._rebindings[inventory] > len(inventory.slots):
            self.index_tensors(inventory)
        self._slots[id(later)] = slot
        if slot.is_state:
            self.forget_addresses()
        return slot

    def index_tensors(self, inventory: Inventory) -> None:
        """Index a model's tensors again, as is needed after an undo has bound buffers to their earlier tensors."""
        self._drop_tensors_of(inventory)
        self._add_tensors_of(inventory)

    def _index(self, inventory: Inventory) -> None:
        """Add a model to the index. A layer that is already there, as in a model inside another, keeps its owner."""
        new_layers = {key: info for key, info in inventory.layers.items() if self.find(info.ref()) is None}
        self.layers.update(new_layers)
        self._add_tensors_of(inventory)
        self.version += 1

    def _index_again(self, inventory: Inventory) -> None:
        """Bring a model's entries up to date. What it has lost goes to any other model that holds it too."""
        dropped = self._drop_layers_of(inventory) | self._drop_tensors_of(inventory)
        for each in self.inventories:
            if each is inventory or _holds_any(each, dropped):
                self._index(each)
        self.forget_addresses()
        self.version += 1
        for layer in copy_of_shared(self._unwatched):
            if self.find(layer) is not None:
                self._unwatched.pop(layer, None)

    def _add_tensors_of(self, inventory: Inventory) -> None:
        new_slots = {id(slot.fetch()): slot for slot in inventory.slots if self.slot_of(slot.fetch()) is None}
        self._slots.update(new_slots)
        self.forget_addresses()

    def _drop_layers_of(self, inventory: Inventory) -> set[int]:
        """Take a model's layers out of the index, and return their ids."""
        keys = {key for key, info in self.layers.copy().items() if info.inventory is inventory}
        for key in keys:
            self.layers.pop(key, None)
        return keys

    def _drop_tensors_of(self, inventory: Inventory) -> set[int]:
        """Take a model's tensors out of the index, and return their ids."""
        keys = {key for key, slot in self._slots.copy().items() if slot.layer.inventory is inventory}
        for key in keys:
            self._slots.pop(key, None)
        self._rebindings.pop(inventory, None)
        return keys


def _holds_any(inventory: Inventory, ids: set[int]) -> bool:
    """Return whether the model holds a layer or a tensor that has one of these ids."""
    if not ids.isdisjoint(inventory.layers):
        return True
    return any(id(slot.fetch()) in ids for slot in inventory.slots)

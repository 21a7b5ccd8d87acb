"""Copies of what a step is about to change: to replay it from, and to undo it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Hashable, Mapping, NamedTuple, Sequence

from ..core import objects
from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..scan.choose import save_values
from .inventory import Inventory, TensorSlot, bound_tensors

if TYPE_CHECKING:
    from .tape import Source

_STASH_BYTES = 1 << 20  # holding a larger tensor that forward stashed on a layer would double its memory
_MAX_CONTAINER = 256  # a longer one is a vocabulary or a log


class CopyBudget:
    """Copies tensors until so many bytes are used up."""

    def __init__(self, size: int) -> None:
        self._room = size

    def take(self, tensor: Tensor) -> Tensor | None:
        """None if there is no room left for it, in the budget or on its device."""
        size = tensors.size_of(tensor)
        if size > self._room:
            return None
        try:
            copy = tensors.copy_of(tensor)
        except MemoryError:
            self._room = 0
            return None
        self._room -= size
        return copy


class Saved:
    """Part of a model's state as it was at `time` on the tape. Two with the same `key` hold the same part."""

    def __init__(self, inventory: Inventory, key: Hashable, time: int) -> None:
        self.inventory, self.key, self.time = inventory, key, time
        self.uncopied: list[TensorSlot] = []  # written to, and too large to copy

    def restore(self) -> None:
        raise NotImplementedError

    def holds(self, slot: TensorSlot) -> bool:
        """Whether `restore` puts that item back."""
        raise NotImplementedError

    def targets(self) -> list[Tensor]:
        """Those that `restore` writes to."""
        raise NotImplementedError


class SavedTensor(Saved):
    """One buffer or statistic, from before a write outside any layer call. `sources` are what was written."""

    def __init__(
        self, slot: TensorSlot, time: int, content: Tensor | None, sources: list[Source], is_rebinding: bool = False
    ) -> None:
        super().__init__(slot.layer.inventory, slot.name, time)
        self.slot = slot
        self.tensor = slot.fetch()
        self.sources = sources
        self._content = content
        self._memory = None
        if content is not None:
            self._memory = tensors.detach(self.tensor)
        elif not is_rebinding:
            self.uncopied = [slot]

    def holds(self, slot: TensorSlot) -> bool:
        return slot is self.slot and not self.uncopied

    def restore(self) -> None:
        self.slot.holder[self.slot.key] = self.tensor
        if self._content is not None:
            tensors.restore_memory(self.tensor, self._memory)
            tensors.overwrite(self.tensor, self._content)

    def targets(self) -> list[Tensor]:
        return [] if self._content is None else [self.tensor]


class Snapshot(Saved):
    """A layer and all below it, from just before a call."""

    _slots: Sequence[TensorSlot] = ()
    _tensors: Sequence[Tensor] = ()
    _restore_values: objects.Restore | None = None
    _authored: _Authored | None = None

    def __init__(self, inventory: Inventory, layer: Layer, time: int, has_gradients: bool) -> None:
        super().__init__(inventory, id(layer), time)
        scope = inventory.scope_of(layer)
        authored = scope.authored()
        if authored:
            self._authored = _Authored(authored, scope.containers)
        self._scope, self._layer, self._was_training = scope, weakref.ref(layer), layer.training
        self.may_change = bool(scope.copied) and scope.may_change()
        if self.may_change:
            self._slots, self._tensors = bound_tensors(scope.copied)
            self._restore_values = save_values(self._tensors)
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}  # those that the call wrote to, and their earlier values
        self.written: list[TensorSlot] = []
        self._memory: dict[str, tuple[Tensor, Tensor]] = {}  # each tensor that it wrote to, and the memory that it had
        self._bindings: dict[str, tuple[TensorSlot, Tensor]] = {}  # the large buffers that it bound to another tensor
        self._is_inference = not (has_gradients or layer.training)
        self._inference_copies = CopyBudget(inventory.copy_limit)

    def before_write(self, slot: TensorSlot, budget: CopyBudget) -> None:
        """Copy a weight or a large buffer, now that the call turns out to write to it.

        Inference has a small budget of its own, or a decoder's whole cache would be copied for each token.
        """
        if slot.name in self._memory:
            return
        tensor = slot.fetch()
        self._memory[slot.name] = (tensor, tensors.detach(tensor))
        if any(slot is known for known in self._slots):
            return
        self.written.append(slot)
        self.may_change = True
        if self._is_inference:
            budget = self._inference_copies
        copy = budget.take(tensor)
        if copy is None:
            self.uncopied.append(slot)
        else:
            self.weights[slot.name] = (tensor, copy)

    def before_rebinding(self, slot: TensorSlot) -> None:
        """Keep the tensor of a saved buffer, which the call is about to bind to another. That needs no copy."""
        if slot.is_state:
            self.may_change = True
            self._bindings.setdefault(slot.name, (slot, slot.fetch()))

    def holds(self, slot: TensorSlot) -> bool:
        return slot.name in self.weights

    def rewind_attributes(self) -> None:
        if self._authored is not None:
            self._authored.restore_attributes()

    def prepare_for_replay(self) -> None:
        layer = self._layer()
        if layer is not None and layer.training != self._was_training:
            layer.train() if self._was_training else layer.eval()
        self.rewind_attributes()
        for each in self._scope.authored():
            layers.use_original_methods(each)

    def present_tensors(self) -> list[Tensor]:
        """What its buffers and statistics are bound to now."""
        buffers = [tensor for layer in self._scope.authored() for tensor in layers.buffers_of(layer).values()]
        return bound_tensors(self._scope.copied)[1] + [tensor for tensor in buffers if tensor is not None]

    def targets(self) -> list[Tensor]:
        return [*self._tensors, *(tensor for tensor, _ in self.weights.values())]

    def restore(self) -> None:
        if self._authored is not None:
            self._authored.restore_buffers()
        for slot, tensor in zip(self._slots, self._tensors):
            if slot.key in slot.holder:
                slot.holder[slot.key] = tensor
        for slot, tensor in self._bindings.values():
            slot.holder[slot.key] = tensor
        with unobserved():
            for tensor, memory in self._memory.values():
                tensors.restore_memory(tensor, memory)
            if self._restore_values is not None:
                self._restore_values()
            for tensor, content in self.weights.values():
                tensors.overwrite(tensor, content)


class _Authored:
    """What the layers that are not Paddle's own had bound to their attributes and buffers."""

    def __init__(self, authored: Sequence[Layer], containers: Sequence[tuple[weakref.ref[Layer], str]]) -> None:
        self._attributes: list[Any] = list(map(vars, authored))
        self._earlier_attributes = list(map(dict.copy, self._attributes))
        self._buffers = list(map(layers.buffers_of, authored))
        self._earlier_buffers = {id(each): _bindings_in(each) for each in filter(None, self._buffers)}
        self._refills = _saved_containers(containers)

    def restore_attributes(self) -> None:
        for attributes, earlier in zip(self._attributes, self._earlier_attributes):
            objects.restore_mapping(attributes, earlier)
        for restore in self._refills:
            restore()

    def restore_buffers(self) -> None:
        for buffers in self._buffers:
            self._earlier_buffers.get(id(buffers), _Bindings()).restore(buffers)


class _Bindings(NamedTuple):
    """What one layer's buffers were."""

    names: frozenset[str] = frozenset()
    small: Mapping[str, Tensor] = {}

    def restore(self, buffers: dict[str, Tensor]) -> None:
        for name in set(buffers) - self.names:
            del buffers[name]
        buffers.update(self.small)


def _bindings_in(buffers: dict[str, Tensor]) -> _Bindings:
    small = {name: each for name, each in buffers.items() if each is None or tensors.size_of(each) <= _STASH_BYTES}
    return _Bindings(frozenset(buffers), small)


def _saved_containers(places: Sequence[tuple[weakref.ref[Layer], str]]) -> list[objects.Restore]:
    restores = []
    for ref, name in places:
        value = getattr(ref(), "__dict__", {}).get(name)
        is_long = isinstance(value, objects.CONTAINERS) and len(value) > _MAX_CONTAINER
        restore = None if is_long else objects.saved(value)
        if restore is not None:
            restores.append(restore)
    return restores

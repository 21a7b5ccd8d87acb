"""Copies the state that a step is about to change, so that the step can be replayed and undone."""

from __future__ import annotations

import weakref
from typing import Hashable, Sequence

from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..scan.choose import save_values
from ..scan.scanner import Restore
from .attributes import SavedAttributes
from .inventory import Inventory, TensorSlot, bound_tensors


class CopyBudget:
    """Copies tensors until `size` bytes are used up."""

    def __init__(self, size: int) -> None:
        self._room = size

    def take(self, tensor: Tensor) -> Tensor | None:
        """Return a copy of the tensor, or None if there is no room for it in the budget or on its device."""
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
    """Holds part of a model's state as it was at `time` on the clock. Two with the same `key` hold the same part."""

    def __init__(self, inventory: Inventory, key: Hashable, time: int, state: Sequence[TensorSlot]) -> None:
        self.inventory = inventory
        self.key = key
        self.time = time
        self.state = list(state)  # the statistics and saved buffers that may have changed since
        self.uncopied: list[TensorSlot] = []  # these were written to, and were too large to copy

    def restore(self) -> None:
        """Put the state back."""
        raise NotImplementedError

    def holds(self, slot: TensorSlot) -> bool:
        """Return whether `restore` puts that slot back."""
        raise NotImplementedError

    def targets(self) -> list[Tensor]:
        """List the tensors that `restore` writes to."""
        raise NotImplementedError


class Snapshot(Saved):
    """Holds the state of a layer and all below it, from just before a call.

    Small state is copied at once. A weight or a large buffer is copied only when the call turns out to write to it.
    """

    def __init__(self, inventory: Inventory, layer: Layer, time: int, has_gradients: bool) -> None:
        scope = inventory.scope_of(layer)
        super().__init__(inventory, id(layer), time, scope.state)
        self._scope = scope
        self._layer = weakref.ref(layer)
        self._was_training = layer.training
        self._modes = scope.modes()

        self._attributes: SavedAttributes | None = None
        custom_layers = scope.custom_layers()
        if custom_layers:
            self._attributes = SavedAttributes(custom_layers, scope.containers)

        # These hold what is copied at once.
        self._slots: Sequence[TensorSlot] = ()
        self._tensors: Sequence[Tensor] = ()
        self._restore_values: Restore | None = None
        self.may_change = bool(scope.copied_slots) and scope.may_change()
        if self.may_change:
            self._slots, self._tensors = bound_tensors(scope.copied_slots)
            self._restore_values = save_values(self._tensors)

        # These are filled in during the call. The dicts go by the name of the slot.
        self.written: list[TensorSlot] = []  # what the call wrote to, beside what was copied at once
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}  # the tensors of those, and their earlier values
        self._memory: dict[str, tuple[Tensor, Tensor]] = {}  # each tensor that it wrote to, and its earlier memory
        self._bindings: dict[str, tuple[TensorSlot, Tensor]] = {}  # each slot that it rebound, and its earlier tensor
        self._is_inference = not (has_gradients or layer.training)
        self._inference_budget = CopyBudget(inventory.copy_limit)

    def before_write(self, slot: TensorSlot, budget: CopyBudget) -> None:
        """Copy a weight or a large buffer, now that the call turns out to write to it.

        Inference has a small budget of its own. Otherwise a decoder's whole cache would be copied for each token.
        """
        if slot.name in self._memory:
            return
        tensor = slot.fetch()
        self._memory[slot.name] = (tensor, tensors.detach(tensor))
        if any(slot is copied for copied in self._slots):
            return
        self.written.append(slot)
        if slot.is_state:
            self.state.append(slot)  # it may belong to a layer outside the call
        self.may_change = True
        if self._is_inference:
            budget = self._inference_budget
        copy = budget.take(tensor)
        if copy is None:
            self.uncopied.append(slot)
        else:
            self.weights[slot.name] = (tensor, copy)

    def before_rebinding(self, slot: TensorSlot) -> None:
        """Keep the tensor of a saved buffer, which the call is about to bind to another. That needs no copy."""
        if slot.is_state:
            self.may_change = True
            self.state.append(slot)
            self._bindings.setdefault(slot.name, (slot, slot.fetch()))

    def holds(self, slot: TensorSlot) -> bool:
        return slot.name in self.weights

    def rewind_attributes(self) -> None:
        """Put back the plain attributes of the custom layers, such as counters and lists."""
        if self._attributes is not None:
            self._attributes.restore_attributes()

    def undo_attributes(self) -> None:
        """Put back the plain attributes that must not outlast a dropped step."""
        if self.weights:  # an attribute that says "initialised" must go back with the weights that it speaks of
            self.rewind_attributes()
        elif self._attributes is not None:
            self._attributes.restore_harmed_numbers()

    def prepare_for_replay(self) -> None:
        """Give the layers the modes and the attributes that they had in the call, and their own methods."""
        layer = self._layer()
        if layer is not None and layer.training != self._was_training:
            if self._was_training:
                layer.train()
            else:
                layer.eval()
        self._scope.set_modes(self._modes)  # `train` and `eval` set Paddle's own mode too, but give all layers one mode
        self.rewind_attributes()
        for custom_layer in self._scope.custom_layers():
            layers.use_original_methods(custom_layer)

    def present_tensors(self) -> list[Tensor]:
        """List the tensors that the layers' buffers and statistics are bound to now."""
        _, found = bound_tensors(self._scope.copied_slots)
        for layer in self._scope.custom_layers():
            buffers = layers.buffers_of(layer)
            found += [tensor for tensor in buffers.values() if tensor is not None]
        return found

    def targets(self) -> list[Tensor]:
        weights = [tensor for tensor, _ in self.weights.values()]
        return [*self._tensors, *weights]

    def restore(self) -> None:
        self._restore_bindings()
        with unobserved():
            for tensor, memory in self._memory.values():
                tensors.restore_memory(tensor, memory)
            if self._restore_values is not None:
                self._restore_values()
            for tensor, content in self.weights.values():
                tensors.overwrite(tensor, content)

    def _restore_bindings(self) -> None:
        """Bind each buffer to the tensor that it had before the call."""
        if self._attributes is not None:
            self._attributes.restore_buffers()
        for slot, tensor in zip(self._slots, self._tensors):
            if slot.exists:
                slot.bind(tensor)
        for slot, tensor in self._bindings.values():
            slot.bind(tensor)

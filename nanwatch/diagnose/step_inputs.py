"""Sorts the inputs of a traced step into kinds: the batch, weights, gradients, carried state and tables."""

from __future__ import annotations

import enum
from collections import Counter
from typing import Sequence

from ..capture.registry import Registry
from ..capture.tape import Tape, ancestors
from ..core import traits
from ..framework import loaders, tensors
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.graph import Op, Value
from .ancestry import ancestor_ops, ancestor_values
from .incident import Incident
from .variables import is_buffer_of_a_layer, variable_holding


class InputKind(enum.Flag):
    """What an input is to a step. A value that the step computes has the flags of all that it is computed from."""

    CONSTANT = 0
    BATCH = enum.auto()
    WEIGHT = enum.auto()
    CARRIED = enum.auto()  # an earlier step made it, or another rank
    GRADIENT = enum.auto()  # the program read it from `weight.grad`
    TABLE = enum.auto()  # any other tensor that is older than the step
    RANDOM = enum.auto()


class StepInputs:
    """Knows the kind and the name of each value in one trace, and the size of its batch."""

    def __init__(self, ops: Sequence[Op], incident: Incident) -> None:
        self._incident = incident
        all_inputs: list[Value] = []
        for op in ops:
            all_inputs.extend(op.inputs)
        values = list(dict.fromkeys(all_inputs))

        # The tensors that the model was called with, and what each of them was cut from.
        self.arguments = [value for value in values if value.label and value.shape and not value.opaque]
        self._uncut_arguments = [_before_cuts(argument) for argument in self.arguments]
        self._leaves = [value for value in values if value.producer is None and value.gradient_of is None]
        self._gradient_owners = _gradient_owners(incident.registry, self._leaves)
        self.loaded = self._find_loaded_batch()
        self.batch_size: int | None = None  # the length of the first axis, if that holds the samples
        if not self._is_time_major(ops):
            self.batch_size = self._find_batch_size()
        self._sample_counts = {self.batch_size}
        self._sample_counts.update(value.shape[0] for value in self._uncut_arguments if value.shape)

        self._kinds = {leaf: self._kind_of_leaf(leaf) for leaf in self._leaves}
        for op in ops:
            self._mark_outputs(op)

    def kind_of(self, value: Value) -> InputKind:
        return self._kinds.get(value, InputKind.CONSTANT)

    def depends_on(self, value: Value, kinds: InputKind) -> bool:
        """Return whether the value is computed from an input of any of these kinds."""
        return bool(self.kind_of(value) & kinds)

    def depends_only_on(self, value: Value, kind: InputKind) -> bool:
        """Return whether the value is computed from inputs of this kind, and else only from tables and constants."""
        return self.kind_of(value) & ~InputKind.TABLE == kind

    def is_constant(self, value: Value) -> bool:
        return self.kind_of(value) is InputKind.CONSTANT

    def is_saved_with_model(self, leaf: Value) -> bool:
        """Return whether a leaf is a weight, or a buffer that checkpoints hold and that no step writes to."""
        if self.kind_of(leaf) is InputKind.WEIGHT:
            return True
        slot = self._incident.registry.slot_of(leaf.original)
        return slot is not None and slot.is_state and self.kind_of(leaf) is InputKind.TABLE

    def is_untrained(self, leaf: Value) -> bool:
        """Return whether a leaf is saved with the model, and is frozen or has had no update yet."""
        if leaf.original is None or not self.is_saved_with_model(leaf):
            return False
        return leaf.original.stop_gradient or not self._incident.run_history.updates

    def is_from_earlier_step(self, leaf: Value) -> bool:
        """Return whether a carried leaf is known to be older than this step."""
        if self._incident.run_history.was_received(leaf.original):
            return False
        if not leaf.opaque:
            return True
        return getattr(leaf.opaque, "id", None) == "unknown.released"

    def has_batch_length(self, value: Value) -> bool:
        """Return whether the value's first axis is as long as the batch."""
        return value.shape[:1] == [self.batch_size]

    def starts_the_batch(self, value: Value) -> bool:
        """Return whether this is a leaf of the batch, or an argument of the model that ops made from no data."""
        if self.kind_of(value) != InputKind.BATCH:
            return False
        if value.producer is None:
            return True
        return not any(self.depends_on(source, InputKind.BATCH) for source in value.producer.inputs)

    def is_surely_batch(self, leaf: Value) -> bool:
        """Return whether a leaf went into the model or came out of a loader.

        Any other leaf that looks like a target may also have been computed from an output, with NumPy.
        """
        if leaf.label or leaf in self._uncut_arguments:
            return True
        return self.loaded is not None and self.loaded.holds_any({id(leaf.original)})

    def name_of(self, value: Value) -> str | None:
        """Return the name that the user's program has for a value."""
        tensor = value.original
        if tensor is None:
            return value.label
        slot = self._incident.registry.slot_of(tensor)
        if slot is not None:
            return slot.name
        owner = self._owner_of_gradient(value)
        if owner is not None:
            return say("harm.gradient", name=self._name_of_variable(owner))
        taped = self._incident.record.tape.taped_tensor_of(tensor)
        if taped is not None and taped.state_name is not None:
            return taped.state_name
        name = value.label
        if not name or value.is_inner_argument:
            name = variable_holding(tensor, self._incident.frames) or name
        if not name and tensor.persistable:
            return tensor.name
        return name

    def name_of_batch_behind(self, value: Value) -> str | None:
        """Name the nearest part of the batch that a value is computed from."""
        for ancestor in ancestor_values([value]):
            if self.starts_the_batch(ancestor):
                return self.name_of(ancestor)
        return self.name_of(value)

    def name_of_weight_behind(self, value: Value) -> str | None:
        """Name the nearest weight that a value is computed from."""
        for ancestor in ancestor_values([value]):
            if ancestor.producer is None and self.kind_of(ancestor) is InputKind.WEIGHT:
                return self.name_of(ancestor)
        return self.name_of(value)

    def _name_of_variable(self, tensor: Tensor) -> str:
        slot = self._incident.registry.slot_of(tensor)
        if slot is not None:
            return slot.name
        return variable_holding(tensor, self._incident.frames) or say("a_tensor")

    def _owner_of_gradient(self, leaf: Value) -> Tensor | None:
        """Return the tensor whose gradient this leaf is, if it is one."""
        if leaf.original is None:
            return None
        return self._gradient_owners.get(tensors.address(leaf.original))

    def _find_loaded_batch(self) -> loaders.Batch | None:
        """Find the newest batch from a loader that this step has used."""
        ids = {id(leaf.original) for leaf in self._leaves}
        for batch in reversed(loaders.recent):
            if batch.holds_any(ids):
                return batch
        return None

    def _is_time_major(self, ops: Sequence[Op]) -> bool:
        """Return whether the first axis of the model's input is time, and the samples lie along the second."""
        recurrent = next((op for op in ops if op.name == "rnn"), None)
        # That op always takes time first.
        if recurrent is not None and self._has_axes_of_an_argument(recurrent.inputs[0]):
            return True
        if self.loaded is None or not self.loaded.indices or not self.arguments:
            return False
        count = len(self.loaded.indices)
        return all(value.shape[0] != count and value.shape[1:2] == [count] for value in self.arguments)

    def _has_axes_of_an_argument(self, value: Value) -> bool:
        """Return whether a value's first two axes are those of an argument of the model, in the same order."""
        if any(op.name == "transpose" for op in ancestor_ops([value])):
            return False
        return any(each in self.arguments and each.shape[:2] == value.shape[:2] for each in ancestor_values([value]))

    def _find_batch_size(self) -> int | None:
        """Take the loader's batch size if an input has that length, and else the most common length."""
        inputs = self.arguments
        if not inputs:
            inputs = [leaf for leaf in self._leaves if leaf.shape and not _is_weight(leaf) and not leaf.opaque]
        lengths = Counter(value.shape[0] for value in inputs)
        if not lengths:
            return None
        if self.loaded is not None and self.loaded.indices and len(self.loaded.indices) in lengths:
            return len(self.loaded.indices)
        length, _ = lengths.most_common(1)[0]
        return length

    def _kind_of_leaf(self, leaf: Value) -> InputKind:
        tensor = leaf.original
        if tensor is not None:
            slot = self._incident.registry.slot_of(tensor)
            if slot is not None and slot.is_buffer:
                if slot.name in slot.layer.inventory.written:
                    return InputKind.CARRIED
                return InputKind.TABLE
        if _is_weight(leaf):
            return InputKind.WEIGHT
        if leaf.opaque:
            return InputKind.CARRIED
        if self._owner_of_gradient(leaf) is not None:
            return InputKind.GRADIENT
        if tensor is not None and not leaf.was_overwritten and _is_carried(tensor, self._incident.record.tape):
            return InputKind.CARRIED
        if self.is_surely_batch(leaf) or self._looks_like_batch(leaf):
            return InputKind.BATCH
        return InputKind.TABLE

    def _looks_like_batch(self, leaf: Value) -> bool:
        """Go by the leaf's length. A table of classes, features or time steps may have the same length by chance."""
        if not leaf.shape or leaf.shape[0] not in self._sample_counts:
            return False
        if is_buffer_of_a_layer(leaf.original, self._incident.frames):
            return False
        if leaf.consumers and all(_broadcasts_over_samples(op, leaf) for op in leaf.consumers):
            return False
        return not self._has_outlived_inputs(leaf)

    def _has_outlived_inputs(self, leaf: Value) -> bool:
        """Return whether the first step used this leaf too, while the model's inputs of that length are all new."""
        history = self._incident.run_history
        inputs = [value for value in self._uncut_arguments if value.shape[:1] == leaf.shape[:1]]
        if not inputs:
            return False
        are_new = all(value.producer is None and not history.was_in_first_step(value.original) for value in inputs)
        return are_new and history.was_in_first_step(leaf.original)

    def _mark_outputs(self, op: Op) -> None:
        """Give an op's outputs the kinds of its inputs."""
        kind = InputKind.CONSTANT
        if op.name in traits.RANDOM and op.name != "rnn":
            kind = InputKind.RANDOM
        for value in [*op.inputs, *op.inner.values()]:
            kind |= self.kind_of(value)

        # An argument of the model that ops have made from no data, with `randn` for example, is the batch.
        may_make_batch = not op.in_model and not kind & ~(InputKind.RANDOM | InputKind.TABLE)
        for value in op.outputs:
            if value.producer is not op:
                continue
            if value.label and may_make_batch:
                self._kinds[value] = InputKind.BATCH
            else:
                self._kinds[value] = kind


def _gradient_owners(registry: Registry, leaves: Sequence[Value]) -> dict[int, Tensor]:
    """Map the address of each gradient to its weight or input. `weight.grad` is a new object each time."""
    variables = []
    for leaf in leaves:
        tensor = leaf.original
        if tensor is not None and tensors.address(tensor) and tensor.is_leaf and not tensor.stop_gradient:
            variables.append(tensor)
    for inventory in registry.inventories:
        if not inventory.is_in_use_elsewhere:
            _, weights = inventory.trainable()
            variables.extend(weights)

    owners = {}
    for variable, gradient in zip(variables, tensors.gradients_of(variables)):
        if gradient is not None and tensors.address(gradient):
            owners[tensors.address(gradient)] = variable
    return owners


def _broadcasts_over_samples(op: Op, value: Value) -> bool:
    """Return whether the op lines the value up with the last axes of a larger input, as `x / std` does."""
    if op.name not in traits.ELEMENTWISE:
        return False
    axes = len(value.shape)
    return any(len(other.shape) > axes and other.shape[-axes:] == value.shape for other in op.inputs)


def _is_carried(tensor: Tensor, tape: Tape) -> bool:
    """Return whether another rank or a model made the tensor. A batch may have been through ops, but no layer."""
    if tape.sender_of(tensor) is not None:
        return True
    taped = tape.taped_tensor_of(tensor)
    if taped is None:
        return False
    return any(entry.is_call or entry.is_differentiable or entry.is_released for entry in ancestors([taped]))


def _is_weight(leaf: Value) -> bool:
    return leaf.original is not None and leaf.original.persistable


def _before_cuts(value: Value) -> Value:
    """Follow a model's argument back to the tensor that it was cut from."""
    while True:
        op = value.producer
        if op is None or not op.inputs or op.name not in traits.MOVERS | traits.PICKERS:
            return value
        value = op.inputs[0]

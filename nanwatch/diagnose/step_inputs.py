"""What each value from before a traced step is to it: part of the batch, a weight, a gradient, state or a table."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from typing import Sequence

from ..capture.registry import Registry
from ..capture.tape import TapedTensor, ancestors
from ..core import traits
from ..framework import loaders, tensors
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.graph import Op, Value
from .incident import Incident


class InputKind(enum.Flag):
    """Of a value that the step has made, the roles of all that it descends from."""

    CONSTANT = 0
    BATCH = enum.auto()
    WEIGHT = enum.auto()
    CARRIED = enum.auto()  # an earlier step made it, or another rank
    GRADIENT = enum.auto()  # the program read it from `weight.grad`
    TABLE = enum.auto()
    RANDOM = enum.auto()


class StepInputs:
    """Of the values in one trace."""

    def __init__(self, ops: Sequence[Op], incident: Incident) -> None:
        self._incident = incident
        self._roles: dict[Value, InputKind] = defaultdict(lambda: InputKind.CONSTANT)
        values = list(dict.fromkeys(value for op in ops for value in op.inputs))
        self.arguments = [value for value in values if value.label and value.shape and not value.opaque]
        self._uncut_arguments = list(map(_uncut, self.arguments))
        self._leaves = [value for value in values if value.producer is None and value.gradient_of is None]
        self._gradient_owners = _gradient_owners(incident.registry, self._leaves)
        self.loaded = self._loaded_batch()
        self.batch_size = self._batch_size()
        self._lengths = {self.batch_size, *(value.shape[0] for value in self._uncut_arguments if value.shape)}
        self._roles.update({leaf: self._of_leaf(leaf) for leaf in self._leaves})
        for op in ops:
            self._pass_on(op)

    def __getitem__(self, value: Value) -> InputKind:
        return self._roles[value]

    def starts_the_batch(self, value: Value) -> bool:
        """A leaf of the batch, or an argument of the model that ops have made from no data at all."""
        if self._roles[value] != InputKind.BATCH:
            return False
        return value.producer is None or not any(self._roles[each] & InputKind.BATCH for each in value.producer.inputs)

    def is_surely_batch(self, leaf: Value) -> bool:
        """It went into the model, or came out of a loader. A target may as well be NumPy's work on an output."""
        if leaf.label or any(value is leaf for value in self._uncut_arguments):
            return True
        return self.loaded is not None and self.loaded.holds_any({id(leaf.original)})

    def _owner_of_gradient(self, leaf: Value) -> Tensor | None:
        return None if leaf.original is None else self._gradient_owners.get(tensors.address(leaf.original))

    def name_of(self, value: Value) -> str | None:
        """As the user's program has it."""
        original, incident = value.original, self._incident
        if original is None:
            return value.label
        item = incident.registry.slot_of(original)
        if item is not None:
            return item.name
        owner = self._owner_of_gradient(value)
        if owner is not None:
            item = incident.registry.slot_of(owner)
            return say("harm.gradient", name=item.name if item else incident.variable_holding(owner) or say("a_tensor"))
        link = incident.record.tape.taped_tensor_of(original)
        if link is not None and link.state_name is not None:
            return link.state_name
        return value.label or incident.variable_holding(original) or (original.name if original.persistable else None)

    def _loaded_batch(self) -> loaders.Batch | None:
        ids = {id(leaf.original) for leaf in self._leaves}
        return next((batch for batch in reversed(loaders.recent) if batch.holds_any(ids)), None)

    def _batch_size(self) -> int | None:
        data = [leaf for leaf in self._leaves if leaf.shape and not _is_weight(leaf) and not leaf.opaque]
        lengths = Counter(value.shape[0] for value in self.arguments or data)
        if self.loaded and self.loaded.indices and len(self.loaded.indices) in lengths:
            return len(self.loaded.indices)
        return lengths.most_common(1)[0][0] if lengths else None

    def _of_leaf(self, leaf: Value) -> InputKind:
        original, incident = leaf.original, self._incident
        item = None if original is None else incident.registry.slot_of(original)
        if item is not None and item.is_buffer:
            return InputKind.CARRIED if item.name in item.layer.inventory.written else InputKind.TABLE
        if _is_weight(leaf):
            return InputKind.WEIGHT
        tape = incident.record.tape
        if leaf.opaque:
            return InputKind.CARRIED
        if self._owner_of_gradient(leaf) is not None:
            return InputKind.GRADIENT
        if original is not None and (tape.sender_of(original) or _is_models_work(tape.taped_tensor_of(original))):
            return InputKind.CARRIED
        return InputKind.BATCH if self.is_surely_batch(leaf) or self._has_samples(leaf) else InputKind.TABLE

    def _has_samples(self, leaf: Value) -> bool:
        """By its length, which a table of classes, features or time steps may share by chance."""
        if not leaf.shape or leaf.shape[0] not in self._lengths or self._incident.is_kept_by_a_layer(leaf.original):
            return False
        if leaf.consumers and all(_spreads_over_samples(op, leaf) for op in leaf.consumers):
            return False
        run_history = self._incident.run_history
        inputs = [each for each in self._uncut_arguments if each.shape[:1] == leaf.shape[:1]]
        are_new = all(each.producer is None and not run_history.was_in_first_step(each.original) for each in inputs)
        return not (inputs and are_new and run_history.was_in_first_step(leaf.original))

    def _pass_on(self, op: Op) -> None:
        role = InputKind.RANDOM if op.name in traits.RANDOM and op.name != "rnn" else InputKind.CONSTANT
        for value in [*op.inputs, *op.inner.values()]:
            role |= self._roles[value]
        for value in op.outputs:
            if value.producer is op:
                is_made_up = value.label and not op.in_model and not role & ~(InputKind.RANDOM | InputKind.TABLE)
                self._roles[value] = InputKind.BATCH if is_made_up else role


def _gradient_owners(registry: Registry, leaves: Sequence[Value]) -> dict[int, Tensor]:
    """Weights and inputs by the address of their gradient, since `weight.grad` is a new object each time."""
    given = [leaf.original for leaf in leaves if leaf.original is not None and tensors.address(leaf.original)]
    inputs = [tensor for tensor in given if tensor.is_leaf and not tensor.stop_gradient]
    variables = [*inputs, *(weight for inventory in registry.inventories for weight in inventory.trainable()[1])]
    owners = {}
    for variable, gradient in zip(variables, tensors.gradients_of(variables)):
        if gradient is not None and tensors.address(gradient):
            owners[tensors.address(gradient)] = variable
    return owners


def _spreads_over_samples(op: Op, value: Value) -> bool:
    """Whether the op lines the value up with the last axes of a larger input, as `x / std` does."""
    rank = len(value.shape)
    is_behind = any(len(each.shape) > rank and each.shape[-rank:] == value.shape for each in op.inputs)
    return is_behind and op.name in traits.ELEMENTWISE


def _is_models_work(link: TapedTensor | None) -> bool:
    """A batch may have been through ops before the trace began, but through no layer."""
    behind = [] if link is None else ancestors([link])
    return any(entry.is_call or entry.is_differentiable or entry.is_released for entry in behind)


def _is_weight(leaf: Value) -> bool:
    return leaf.original is not None and leaf.original.persistable


def _uncut(value: Value) -> Value:
    """What a model's argument was cut from."""
    while (
        value.producer is not None and value.producer.name in traits.MOVERS | traits.PICKERS and value.producer.inputs
    ):
        value = value.producer.inputs[0]
    return value

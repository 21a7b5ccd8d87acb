"""Lists the tensors that a snapshot holds. A key stays the same when the program binds its name to another tensor."""

from __future__ import annotations

import weakref
from typing import Dict, Hashable, NamedTuple, Sequence

from ...capture.inventory import Inventory, TensorSlot, bound_tensors
from ...core.sites import stack_frames
from ...framework import optimizers, tensors
from ...framework.optimizers import Optimizer, OptimizerState
from ...framework.tensors import Tensor
from ..loop import Average
from ..model import WatchedModel
from ..program import Program

_MIN_BASE_BYTES = 4 << 20

State = Dict[Hashable, Tensor]


class NotCopyable(Exception):
    """A tensor's values are spread over the ranks, in a form that a snapshot cannot hold."""


class _OptimizerKey(NamedTuple):
    optimizer: weakref.ref[Optimizer]
    kind: str
    owner: str


def own_state(program: Program, model: WatchedModel) -> State:
    """List the model's weights, statistics and saved buffers, and its share of its optimizers' state."""
    program.registry.refresh_if_stale(model.inventory)
    state = _layer_state(model.inventory)
    for optimizer in model.optimizers():
        state.update(optimizer_state(program, model, optimizer, optimizers.all_state_of(optimizer)))
    return state


def optimizer_state(program: Program, model: WatchedModel, optimizer: Optimizer, found: OptimizerState) -> State:
    """Pick the model's share of some state of an optimizer."""
    shares = program.optimizers.record_of(optimizer).by_model(found)
    if shares:  # before its first update, it is not known whom it trains
        found = shares.get(model, {})
    state: State = {}
    for kind, by_owner in found.items():
        for owner, tensor in by_owner.items():
            state[_OptimizerKey(weakref.ref(optimizer), kind, owner)] = tensor
    return _checked(state)


def averages_of(program: Program, model: WatchedModel) -> list[Average]:
    """List the weight averages that follow the model: the toolkit's, and the watched models that nothing trains."""
    if not model.options.may_roll_back:
        return []
    averages = model.attachment.loop.averages(list(stack_frames()))
    for other in program.models.values():
        is_trained = other.has_optimizer or other.trained_steps > 0
        if other is not model and other.options.may_roll_back and not is_trained and _is_like(other, model):
            slots, found = bound_tensors(other.inventory.slots)
            averages.append(Average({slot.name: tensor for slot, tensor in zip(slots, found)}))
    return averages


def state_of_averages(averages: Sequence[Average]) -> State:
    state: State = {}
    for number, average in enumerate(averages):
        for name, tensor in average.tensors.items():
            state[("average", number, name)] = tensor
    return _checked(state)


def frozen_base(inventory: Inventory) -> list[TensorSlot]:
    """List the frozen weights that have never changed, if they are large and more than half of the model."""
    slots, weights = bound_tensors(inventory.parameters)
    base = []
    base_size = 0
    for slot, weight in zip(slots, weights):
        if not slot.is_state and is_unchanged(inventory, slot):
            base.append(slot)
            base_size += tensors.size_of(weight)
    if base_size < _MIN_BASE_BYTES or 2 * base_size <= sum(map(tensors.size_of, weights)):
        return []
    return base


def is_unchanged(inventory: Inventory, slot: TensorSlot) -> bool:
    """Return whether a weight is frozen, has never had a gradient, and has not been written to under the watch."""
    weight = slot.fetch()
    if weight is None:
        return True
    return weight.stop_gradient and slot.name not in inventory.written and tensors.gradient_of(weight) is None


def _layer_state(inventory: Inventory) -> State:
    base = {slot.name for slot in frozen_base(inventory)}
    wanted = [slot for slot in inventory.slots if slot.is_state or not slot.is_buffer]
    slots, found = bound_tensors(slot for slot in wanted if slot.name not in base)
    return _checked({slot.name: tensor for slot, tensor in zip(slots, found)})


def _is_like(other: WatchedModel, model: WatchedModel) -> bool:
    return [slot.name for slot in other.inventory.parameters] == [slot.name for slot in model.inventory.parameters]


def _checked(state: State) -> State:
    """Return the state without its empty tensors. Raise NotCopyable if this rank does not hold all of a tensor."""
    whole = {}
    for key, tensor in state.items():
        if tensor.is_dense() and 0 in tensor.shape:
            continue
        if not tensors.address(tensor):
            raise NotCopyable
        whole[key] = tensor
    return whole

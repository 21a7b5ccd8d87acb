"""Lists the tensors that the checks scan.

Paddle has more ways to write to a tensor than can be intercepted. So the state is scanned at fixed points, whether or
not a write was seen: before an update, after it, before a save, and at the end of a watch.
"""

from __future__ import annotations

from typing import Container, Hashable, Sequence

from ..capture.inventory import Inventory, TensorSlot, bound_tensors, trainable_among
from ..capture.record import ScanGroup, TensorRole
from ..capture.tape import Entry
from ..framework import fleet, fused_shards, optimizers, tensors
from ..framework.optimizers import Optimizer
from ..framework.tensors import Tensor
from .model import WatchedModel
from .optimizer_state import state_group
from .optimizers import WatchedOptimizer
from .undo.log import UndoLog


def changed_by_calls(models: Sequence[WatchedModel], calls: Sequence[Entry] = ()) -> list[ScanGroup]:
    """List all of the models' statistics and buffers, and the weights that `calls` wrote to."""
    groups = [_state(model, model.inventory.state) for model in models]
    return [*groups, *_weights_written_by(calls)]


def unchecked_after_calls(models: Sequence[WatchedModel], calls: Sequence[Entry], undo: UndoLog) -> list[ScanGroup]:
    """Do as `changed_by_calls`, but list only the state of the layers that have run, and what was written to.

    This is for checks within a step. A model whose blocks are called one by one has many of those.
    """
    groups = [_state(model, undo.unchecked_state(model.inventory)) for model in models]
    return [*groups, *_weights_written_by(calls)]


def _state(model: WatchedModel, slots: Sequence[TensorSlot]) -> ScanGroup:
    bound, state = bound_tensors(slots)
    return ScanGroup(TensorRole.STATE, state, model.inventory, bound)


def _weights_written_by(calls: Sequence[Entry]) -> list[ScanGroup]:
    """List the weights that the calls wrote to. A layer may initialise a weight from its first batch."""
    groups = []
    for call in calls:
        for snapshot in call.snapshots:
            if snapshot.written:
                slots, weights = bound_tensors(
                    slot for slot in snapshot.written if not (slot.is_buffer or slot.is_state)
                )
                groups.append(ScanGroup(TensorRole.STATE, weights, snapshot.inventory, slots))
    return groups


def gradients(inventory: Inventory, slots: Sequence[TensorSlot], parameters: list[Tensor]) -> ScanGroup:
    """List the gradients of those parameters that have one."""
    found = tensors.gradients_of(parameters)
    if fused_shards.are_in_use():
        found = [fused_shards.gradient_part(parameter, gradient) for parameter, gradient in zip(parameters, found)]
    if not tensors.holds_only_tensors(found):
        slots = [slot for slot, gradient in zip(slots, found) if gradient is not None]
        found = [gradient for gradient in found if gradient is not None]
    return ScanGroup(TensorRole.GRADIENT, found, inventory, slots)


def gradients_for_update(watched: WatchedOptimizer, model: WatchedModel) -> ScanGroup:
    """List the gradients that an update is about to read. Under sharding it reads slices of any of the model's."""
    if model in watched.sharded_models:
        slots, weights = model.inventory.trainable()
    else:
        slots, weights = trainable_among(watched.slots[model])
    return gradients(model.inventory, slots, weights)


def read_by_update(watched: WatchedOptimizer, optimizer: Optimizer) -> list[ScanGroup]:
    """List the weights and the optimizer's state that an update is about to read."""
    groups = []
    masters = watched.by_model(optimizers.master_weights_of(optimizer))
    for model in watched.models:
        groups.append(state_group(masters[model], model.inventory, TensorRole.WEIGHT))
    return [*groups, *written_by_update(watched, optimizer)]


def written_by_update(watched: WatchedOptimizer, optimizer: Optimizer) -> list[ScanGroup]:
    """List the weights and the moments. A master weight that an update has ruined shows in the weight made from it."""
    groups = []
    moments = watched.by_model(optimizers.moments_of(optimizer))
    for model in watched.models:
        slots, weights = trainable_among(watched.slots[model])  # no update touches a frozen one
        groups.append(ScanGroup(TensorRole.WEIGHT, weights, model.inventory, slots))
        groups.append(state_group(moments[model], model.inventory))
    return groups


def local_weights(model: WatchedModel, slots: Sequence[TensorSlot]) -> ScanGroup:
    """List this rank's part of each of these weights."""
    bound, found = bound_tensors(slots)
    parts = [fleet.local_part(weight) for weight in found]
    return ScanGroup(TensorRole.WEIGHT, parts, model.inventory, bound)


def whole_model(model: WatchedModel, left_out: Container[Hashable] = ()) -> list[ScanGroup]:
    """List the parameters and the saved buffers, but for those whose names are in `left_out`."""
    inventory = model.inventory
    parameters = [slot for slot in inventory.parameters if slot.name not in left_out]
    slots, buffers = bound_tensors(slot for slot in inventory.state if slot.is_buffer and slot.name not in left_out)
    return [local_weights(model, parameters), ScanGroup(TensorRole.STATE, buffers, inventory, slots)]


def optimizer_state(model: WatchedModel, known: dict[Optimizer, WatchedOptimizer]) -> list[ScanGroup]:
    """List the model's moments and master weights in each of the optimizers."""
    groups = []
    for optimizer, watched in known.items():
        if model in watched.models:
            moments = watched.by_model(optimizers.moments_of(optimizer))
            masters = watched.by_model(optimizers.master_weights_of(optimizer))
            groups.append(state_group(moments[model], model.inventory))
            groups.append(state_group(masters[model], model.inventory, TensorRole.WEIGHT))
    return groups

"""Lists what is scanned at the fixed points: before an update, after it, before a save and at the end of a watch.

Paddle has more ways to write to a tensor than can be intercepted. These scans are made whether or not a write was seen,
so they keep the state safe by themselves.
"""

from __future__ import annotations

from typing import Container, Hashable

from ..capture.inventory import bound_tensors, trainable_among
from ..capture.record import ScanGroup, TensorRole
from ..framework import fleet, optimizers
from ..framework.optimizers import Optimizer
from .checks.backward import gradient_group
from .model import WatchedModel
from .optimizers import WatchedOptimizer
from .weights import state_group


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


def gradients_for_update(watched: WatchedOptimizer, model: WatchedModel) -> ScanGroup:
    """List the gradients that an update is about to read. Under sharding it reads slices of any of the model's."""
    if model in watched.in_slices:
        slots, weights = model.inventory.trainable()
    else:
        slots, weights = trainable_among(watched.slots[model])
    return gradient_group(model.inventory, slots, weights)


def whole_model(model: WatchedModel, left_out: Container[Hashable] = ()) -> list[ScanGroup]:
    """List the parameters and the saved buffers, but for those whose names are in `left_out`."""
    inventory = model.inventory
    slots, weights = bound_tensors(slot for slot in inventory.parameters if slot.name not in left_out)
    groups = [ScanGroup(TensorRole.WEIGHT, list(map(fleet.local_part, weights)), inventory, slots)]
    slots, buffers = bound_tensors(slot for slot in inventory.state if slot.is_buffer and slot.name not in left_out)
    groups.append(ScanGroup(TensorRole.STATE, buffers, inventory, slots))
    return groups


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

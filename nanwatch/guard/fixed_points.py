"""Lists what is scanned at the fixed points: before an update, after it, before a save and at the end of a watch.

Paddle has more ways to write to a tensor than can be intercepted. These scans are made whether or not a write was seen,
so they keep the state safe by themselves.
"""

from __future__ import annotations

from typing import Container, Hashable

from ..capture.inventory import present, trainable_among
from ..capture.record import Group, Sink
from ..framework import fleet, optimizers
from ..framework.optimizers import Optimizer
from .models import WatchedModel
from .moments import gradient_group
from .optimizers import WatchedOptimizer
from .weights import state_group


def read_by_update(watched: WatchedOptimizer, optimizer: Optimizer) -> list[Group]:
    """List the weights and the optimizer's state that an update is about to read."""
    groups = []
    masters = watched.by_model(optimizers.master_weights_of(optimizer))
    for model in watched.models:
        groups.append(state_group(masters[model], model.inventory, Sink.WEIGHT))
    return [*groups, *written_by_update(watched, optimizer)]


def written_by_update(watched: WatchedOptimizer, optimizer: Optimizer) -> list[Group]:
    """List the weights and the moments. A master weight that an update has ruined shows in the weight made from it."""
    groups = []
    moments = watched.by_model(optimizers.moments_of(optimizer))
    for model in watched.models:
        items, weights = trainable_among(watched.items[model])  # no update touches a frozen one
        groups.append(Group(Sink.WEIGHT, weights, model.inventory, items))
        groups.append(state_group(moments[model], model.inventory))
    return groups


def gradients_for_update(watched: WatchedOptimizer, model: WatchedModel) -> Group:
    """List the gradients that an update is about to read. Under sharding it reads slices of any of the model's."""
    if model in watched.in_slices:
        items, weights = model.inventory.trainable()
    else:
        items, weights = trainable_among(watched.items[model])
    return gradient_group(model.inventory, items, weights)


def whole_model(model: WatchedModel, left_out: Container[Hashable] = ()) -> list[Group]:
    """List the parameters and the saved buffers, but for those whose names are in `left_out`."""
    inventory = model.inventory
    items, weights = present(item for item in inventory.parameters if item.name not in left_out)
    groups = [Group(Sink.WEIGHT, list(map(fleet.held_part, weights)), inventory, items)]
    items, buffers = present(item for item in inventory.state if item.is_buffer and item.name not in left_out)
    groups.append(Group(Sink.STATE, buffers, inventory, items))
    return groups


def optimizer_state(model: WatchedModel, known: dict[Optimizer, WatchedOptimizer]) -> list[Group]:
    """List the model's moments and master weights in each of the optimizers."""
    groups = []
    for optimizer, watched in known.items():
        if model in watched.models:
            moments = watched.by_model(optimizers.moments_of(optimizer))
            masters = watched.by_model(optimizers.master_weights_of(optimizer))
            groups.append(state_group(moments[model], model.inventory))
            groups.append(state_group(masters[model], model.inventory, Sink.WEIGHT))
    return groups

"""Says why a model cannot be rolled back, where that follows from how it is trained."""

from __future__ import annotations

from ...capture.inventory import bound_tensors
from ...framework import fleet, layers, optimizers, tensors
from ...messages import say
from ..model import WatchedModel
from . import training_state


def obstacle_to_rollbacks(model: WatchedModel) -> str | None:
    """Return why the model can never be rolled back as it is set up now, or None if nothing shows that."""
    _, weights = bound_tensors(model.inventory.parameters)
    members = [named.layer for named in layers.all_layers(model.inventory.model())]
    is_sharded = fleet.stage3_group(members) is not None
    if is_sharded or any(weight.is_dist() or fleet.local_part(weight) is not weight for weight in weights):
        return say("no_rollback.sharded")
    for optimizer in model.optimizers():
        if optimizers.keeps_own_state(optimizer):
            return say("no_rollback.optimizer", optimizer=type(optimizer).__name__)
    base = training_state.frozen_base(model.inventory)
    size = sum(map(tensors.size_of, weights)) - sum(tensors.size_of(slot.fetch()) for slot in base)
    if size > model.snapshots.limit:
        return say("no_rollback.limit_too_small", size=size, limit=model.snapshots.limit)
    return None

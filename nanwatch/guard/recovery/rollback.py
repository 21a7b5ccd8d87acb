"""Takes models back to their snapshots. The data and the learning-rate schedule go on."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ...capture.clock import clock
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...fault import RATE_FACTOR, Fault, Rollback
from ...framework import optimizers
from ..loop import Average
from ..model import WatchedModel
from ..program import Program
from . import training_state
from .snapshots import HostSnapshot
from .training_state import NotCopyable, State


class Target(NamedTuple):
    """A model, with the snapshot that it can go back to and the tensors that would change."""

    model: WatchedModel
    snapshot: HostSnapshot
    state: State
    averages: Sequence[Average]


def trained_together(program: Program, models: Sequence[WatchedModel]) -> list[WatchedModel]:
    """Pick those of the models that are trained, and add each other model that one of their optimizers trains."""
    found = [model for model in dict.fromkeys(models) if model.has_optimizer]
    for model in found:  # the list grows meanwhile
        for optimizer in model.optimizers():
            found += [other for other in program.optimizers.record_of(optimizer).models if other not in found]
    return found


def target_of(program: Program, model: WatchedModel, good_tick: int, with_averages: bool = True) -> Target | None:
    """Find the model's newest snapshot from before the step with this tick."""
    averages = []
    if with_averages:
        averages = training_state.averages_of(program, model)
    try:
        state = {**training_state.own_state(program, model), **training_state.state_of_averages(averages)}
    except NotCopyable:
        return None
    snapshot = model.snapshots.newest_up_to(good_tick, state)
    if snapshot is None:
        return None
    return Target(model, snapshot, state, averages)


def targets_of(program: Program, models: Sequence[WatchedModel], good_tick: int) -> list[Target]:
    """Find a snapshot for each model that a rollback of these would change. Return none unless all have one."""
    asked = [model for model in models if model.options.may_roll_back]
    targets = []
    for model in trained_together(program, asked):
        target = target_of(program, model, good_tick)
        if target is None:
            return []
        targets.append(target)
    return targets


def targets_for(program: Program, models: Sequence[WatchedModel], fault: Fault) -> list[Target]:
    """Find the snapshots of the rollback that a fault names. Another rank may have planned it."""
    assert fault.rollback is not None
    return targets_of(program, models, program.steps.count - fault.rollback.steps_back)


def plan(program: Program, models: Sequence[WatchedModel], owner: WatchedModel) -> Rollback | None:
    """Plan a rollback to before the owner's blow-up. With none, its last update has gone wrong all at once."""
    blow_up = owner.history.blow_ups.present
    good_tick = program.steps.count - 1
    if blow_up is not None:
        good_tick = blow_up.good_tick
    targets = targets_of(program, [owner, *models], good_tick)
    if not targets:
        return None
    steps_back = program.steps.count - max(target.snapshot.tick for target in targets)
    return Rollback(targets[0].snapshot.step, steps_back, owner.rollbacks.count + 1, owner.rollbacks.next_rate_factor)


def roll_back(program: Program, targets: Sequence[Target]) -> None:
    """Restore the snapshots, drop all gradients, and lower the rate of each optimizer."""
    found = []
    for target in targets:
        _restore(program, target)
        found += target.model.optimizers()
    for optimizer in dict.fromkeys(found):
        program.gradients.drop_all(optimizers.parameters_of(optimizer))
        program.optimizers.record_of(optimizer).scale_rate(RATE_FACTOR)
    program.thread().recorder.forget_calls()


def _restore(program: Program, target: Target) -> None:
    model, snapshot, state, averages = target
    _, trainable = model.inventory.trainable()
    program.gradients.drop_all(trainable)
    snapshot.restore(state)
    for average, updates in zip(averages, snapshot.counters):
        average.set_updates(updates)
    model.snapshots.note_rollback_to(snapshot)
    model.history.after_rollback(snapshot.tick)
    model.rollbacks.add(next(clock))
    model.note_clean_step()
    model.note_write(WeightWrite(WriteKind.LOADED, model.step))
    program.thread().undo.after_overwrite(model.inventory)

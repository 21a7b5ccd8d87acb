"""Takes each model's snapshots when they are due, and completes them with optimizer state that appears later."""

from __future__ import annotations

import weakref
from typing import Sequence

from ...capture.inventory import TensorSlot
from ...core.interruptions import defer_signals
from ...framework import optimizers
from ...framework.observers import unobserved
from ...framework.optimizers import Optimizer, OptimizerState
from ...report.notices import suppress_internal_errors
from ..model import WatchedModel
from ..program import Program
from . import training_state
from .snapshots import HostSnapshot
from .training_state import NotCopyable

# With too little memory there is no snapshot, and the run goes on. A broken device is the program's to report.
_COPY_ERRORS = (NotCopyable, MemoryError, OSError)


class SnapshotKeeper:
    """Decides when the snapshots of a session's models are taken."""

    def __init__(self, program: Program) -> None:
        self._program = program
        # What each model's last snapshot was taken from: its list of slots, and those that it left out.
        self._layouts: weakref.WeakKeyDictionary[WatchedModel, tuple[Sequence[TensorSlot], Sequence[TensorSlot]]]
        self._layouts = weakref.WeakKeyDictionary()

    def before_training_call(self, model: WatchedModel) -> None:
        """Take a snapshot, if one is due and the model is between two updates."""
        snapshots = model.snapshots
        if not snapshots.limit or (model.has_new_gradients and model.has_optimizer):
            return
        updates = model.updates
        if not model.has_optimizer:  # each backward may be followed by an update by hand
            updates = model.trained_steps
        if not snapshots.is_due(updates) and not self._has_outgrown_its_snapshots(model):
            return
        with suppress_internal_errors("snapshot"), unobserved():
            self._program.registry.refresh_if_stale(model.inventory)
            self._layouts[model] = (model.inventory.slots, training_state.frozen_base(model.inventory))
            snapshots.note_due(updates)
            if not _is_wrecked(model):
                self._take(model, updates)

    def _has_outgrown_its_snapshots(self, model: WatchedModel) -> bool:
        """Return whether the model has gained weights, or has begun to change a base that its snapshots lack."""
        if model not in self._layouts:
            return True
        slots, base = self._layouts[model]
        inventory = model.inventory
        if slots is not inventory.slots:
            self._layouts[model] = (inventory.slots, base)
            return len(inventory.slots) > len(slots)
        return not all(training_state.is_unchanged(inventory, slot) for slot in base)

    def _take(self, model: WatchedModel, updates: int) -> None:
        program = self._program
        snapshot = HostSnapshot(program.steps.count, model.step, updates)
        averages = training_state.averages_of(program, model)
        snapshot.note_counters([average.updates for average in averages])
        try:
            state = training_state.own_state(program, model)
            state.update(training_state.state_of_averages(averages))
            with defer_signals():  # a handler that saves may swap other weights in
                model.snapshots.take(snapshot, state)
        except _COPY_ERRORS:
            pass

    def before_first_update(self, model: WatchedModel, optimizer: Optimizer) -> None:
        """Add the state that an optimizer has from before the watch, or from a load."""
        self._add(model, optimizer, optimizers.all_state_of(optimizer))

    def on_new_state(self, optimizer: Optimizer, new: OptimizerState) -> None:
        """Add a tensor that an optimizer has just made. Its first values are what every earlier state would give it."""
        for known, watched in self._program.optimizers.known().items():
            if optimizer is known or optimizer is optimizers.innermost(known):
                for model in watched.models:
                    self._add(model, known, new)

    def _add(self, model: WatchedModel, optimizer: Optimizer, found: OptimizerState) -> None:
        if not model.snapshots.kept:
            return
        with suppress_internal_errors("snapshot"), unobserved():
            try:
                model.snapshots.add_new(training_state.optimizer_state(self._program, model, optimizer, found))
            except _COPY_ERRORS:
                model.snapshots.drop_all()


def _is_wrecked(model: WatchedModel) -> bool:
    """Return whether the run goes on in a bad state. New snapshots would then push out the good ones."""
    if model.allowances.has_passed_harm:
        return True
    return model.history.blow_ups.present is not None and model.rollbacks.due is None

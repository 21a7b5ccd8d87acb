"""Lets an update be issued before its step has been checked, so that the GPU has work meanwhile. This is the late stop.

Behind the scans of the step and of all that the update reads, the device copies the weights and the optimizer's state
aside, but only if those scans found something. The update follows, and the scans of what it writes. Only then does
the host read the first scans, and on a fault it copies everything back.

That work lasts only a short time after the wait. So the host does all that it can before it.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

from ..framework import optimizers, tensors
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..report.notices import suppress_internal_errors
from ..scan.choose import save_values
from ..storage.journal import IDLE, UPDATE
from .checks.check import Check
from .model import note_phase
from .session import Session
from .undo.update import UpdateCopy
from .update import LEFT_OUT, Update, UpdateResult


class LateStops:
    """Runs an update ahead of the check of its backward, where that can be undone."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def may_queue_behind_backward(self, update: Update) -> bool:
        """Return whether a backward is still running on the device, and the update's scans can follow it."""
        late = self._session.late_check()
        if late is None or update.takes_closure or not update.watched.models:
            return False
        if self._session.ranks.exist:
            return False
        return not late.record.scans.is_ready()

    def try_to_queue_undo(self, check: Check, update: Update) -> bool:
        """Queue the copy that undoes the update. Return False if the step should be checked first after all."""
        late = self._session.late_check()
        if late is None or late.scaler is not None:  # with a scaler, the optimizer itself waits for the device first
            return False
        with suppress_internal_errors("check of an update"), unobserved():
            copy = _queue_copy(late, check, update)
            if copy is not None:
                check.program.thread().undo.save_update(copy)
                return True
        return False

    def update_then_check(self, check: Check, update: Update) -> UpdateResult:
        """Run the saved update, then the checks. If they find anything, they see the state from before the update."""
        __tracebackhide__ = True
        session = self._session
        program = session.program
        note_phase(check.models, UPDATE)
        with contextlib.ExitStack() as discard_scans:
            with unobserved():
                try:
                    returned = update.run()
                    checks_of_written = update.seal_checks_of_written(program)
                    for each in checks_of_written:
                        discard_scans.callback(each.record.scans.discard)
                finally:
                    redo = self._undo_if_bad(check, update)
            note_phase(check.models, IDLE)
            outcomes = [session.run_late_check(), session.run_in_order(check)]
            if program.gradients.leaves_nothing_for(update.parameters):  # after a skip or a rollback
                return LEFT_OUT
            if any(outcome is not None and outcome.action.skips for outcome in outcomes):
                redo = update.run  # from the gradients of the earlier micro-batches
            if redo is None:
                discard_scans.pop_all()
                return UpdateResult(True, returned, checks_of_written)
        with unobserved():
            redo()
        return UpdateResult(True, returned, update.seal_checks_of_written(program))

    def _undo_if_bad(self, check: Check, update: Update) -> Callable[[], Any] | None:
        """Take the update back if any scan has found something. Return the function that then makes it after all."""
        late = self._session.late_check()
        assert late is not None
        undo = check.program.thread().undo
        try:
            readings = [*check.record.scans.read(), *late.record.scans.read()]  # the later scans first, for one wait
            if any(each.bad for each in readings):
                return undo.undo_update() or update.run
            return None
        finally:
            undo.forget_update()


def _queue_copy(late: Check, check: Check, update: Update) -> UpdateCopy | None:
    """Have the device copy all that the update writes to. Return None if no copy would be whole, or none is needed."""
    weights = _weights_that_move(update)
    if weights is None:
        return None
    state = optimizers.written_by_update(update.optimizer, len(weights))
    if state is None or late.record.scans.is_ready():  # a card that had only the scans left is done by now
        return None
    restore = check.record.scans.save_if_bad([*weights, *state.moments], late.record.scans)
    if restore is None:
        return None
    return UpdateCopy([*weights, *state.moments, *state.powers], [restore, save_values(state.powers)])


def _weights_that_move(update: Update) -> Sequence[Tensor] | None:
    """List the weights that may change. Return None if the update may create state, which no copy could take back."""
    watched = update.watched
    if watched.has_state_for(update.parameters):
        return update.parameters
    gradients = tensors.gradients_of(update.parameters)
    weights = [weight for weight, gradient in zip(update.parameters, gradients) if gradient is not None]
    if watched.has_state_for(weights):
        return weights
    watched.note_state_for(weights)
    return None

"""`stop_at="update"`: lets an update be issued before its step has been judged, so that the GPU never runs dry.

Behind the scans of the step and of all that the update reads, the device copies the weights and the optimizer's state
aside, but only if those scans found something. The update follows. Only then does the host read the scans, and on a
fault it copies everything back.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ..framework import optimizers, tensors
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..scan.choose import save_values
from ..scan.scanner import Restore
from .checks.check import Check
from .optimizers import Update
from .policy import Action
from .session import Session


class Backup(NamedTuple):
    """All that one update writes to."""

    tensors: list[Tensor]
    restores: list[Restore]


class LateStops:
    def __init__(self, session: Session) -> None:
        self._session = session

    def may_go_first(self, update: Update) -> bool:
        """Whether there is a backward still running on the device, that the update could be queued behind."""
        late = self._session.thread().late
        if late is None or update.takes_closure or not update.watched.models:
            return False
        if late.scaler is not None or self._session.peers.exist:
            return False
        return not late.record.scans.is_ready()

    def back_up(self, late: Check, check: Check, update: Update) -> Backup | None:
        """Queue the copy. None where the step is better judged first: its scans are done, or no copy would be whole."""
        moving = _moving(update.parameters, update.watched.has_state_for)
        if moving is None:
            return None
        state = optimizers.written_by_update(update.optimizer, len(moving))
        if state is None or late.record.scans.is_ready():  # a card that had only the scans left is done by now
            return None
        restore = check.record.scans.save_if_bad([*moving, *state.moments], late.record.scans)
        if restore is None:
            return None
        return Backup([*moving, *state.moments, *state.powers], [restore, save_values(state.powers)])

    def update_then_judge(self, late: Check, check: Check, backup: Backup, update: Update) -> tuple[bool, Any]:
        """Returns whether the update stands, and its result. If not, the step was skipped and the update undone."""
        __tracebackhide__ = True
        session = self._session
        redo = None
        with unobserved():
            try:
                result = update.run()
            finally:
                readings = [*check.record.scans.read(), *late.record.scans.read()]  # the later first, for one wait
                if any(read.bad for read in readings):  # a diagnosis needs the weights of the step
                    redo = _take_back(backup, update.run)
        session.judge_late()
        session.judge_after_weights(check)
        if Action.SKIP in (late.action, check.action):
            has_no_gradients = session.gradients.leaves_nothing_for(update.parameters)
            if has_no_gradients:
                return False, None
            redo = update.run  # from the gradients of the earlier micro-batches
        if redo is not None:
            with unobserved():
                redo()
        return True, result


def _moving(parameters: Sequence[Tensor], known: set[int]) -> Sequence[Tensor] | None:
    """The weights that may change. None if the update may create state for one, which no copy could take back."""
    if known.issuperset(map(id, parameters)):
        return parameters
    gradients = tensors.gradients_of(parameters)
    moving = [parameter for parameter, gradient in zip(parameters, gradients) if gradient is not None]
    if known.issuperset(map(id, moving)):
        return moving
    known.update(map(id, moving))
    return None


def _take_back(backup: Backup, run: Callable[[], Any]) -> Callable[[], Any]:
    """Returns the function that makes the update stand after all."""
    try:
        return save_values(backup.tensors)
    except MemoryError:
        return run
    finally:
        for restore in backup.restores:
            restore()

"""`stop_at="update"`: lets an update be issued before its step has been judged, so that the GPU never runs dry.

Behind the step's scans, the device copies the weights and the optimizer's state aside, but only if those scans found
something. The update follows. Only then does the host read the scans, and on a fault it copies everything back.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ..framework import optimizers, tensors
from ..framework.observers import unobserved
from ..framework.optimizers import Optimizer
from ..framework.tensors import Tensor
from ..scan.choose import save_values
from ..scan.scanner import Restore
from .case import Case
from .optimizers import WatchedOptimizer
from .policy import Action
from .session import Session


class Backup(NamedTuple):
    """All that one update writes to."""

    tensors: list[Tensor]
    restores: list[Restore]


class LateStops:
    def __init__(self, session: Session) -> None:
        self._session = session

    def back_up(
        self, case: Case, watched: WatchedOptimizer, optimizer: Optimizer, parameters: Sequence[Tensor]
    ) -> Backup | None:
        """None where the step is better judged first: its scans are done, or the update could not be taken back."""
        scans = case.record.scans
        if scans.is_ready() or not self._is_all_that_is_unchecked(case, watched):
            return None
        moving = _moving(parameters, watched.has_state_for)
        state = None if moving is None else optimizers.written_by_update(optimizer, len(moving))
        if moving is None or state is None or scans.is_ready():  # a card that had only the scans left is done by now
            return None
        restore = scans.save_if_bad([*moving, *state.moments])
        if restore is None:
            return None
        return Backup([*moving, *state.moments, *state.powers], [restore, save_values(state.powers)])

    def _is_all_that_is_unchecked(self, case: Case, watched: WatchedOptimizer) -> bool:
        if case.touches != self._session.touches or case.scaler is not None or self._session.peers.exist:
            return False
        return watched.is_state_checked and set(case.trained).issuperset(watched.models)

    def update_then_judge(self, case: Case, backup: Backup, run: Callable[[], Any]) -> tuple[bool, Any]:
        """Returns whether the update stands, and its result. If not, the step was skipped and the update undone."""
        __tracebackhide__ = True
        redo = None
        with unobserved():
            try:
                result = run()
            finally:
                if any(read.bad for read in case.record.scans.read()):  # a diagnosis needs the weights of the step
                    redo = _take_back(backup, run)
        self._session.judge_late()
        if case.action is Action.SKIP:
            return False, None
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

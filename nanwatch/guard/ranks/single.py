"""Defines all that the session asks of the other ranks, with the answers for a process that has none."""

from __future__ import annotations

from typing import Sequence

from ...capture.tape import Entry
from ...framework.layers import Layer
from ..checks.check import Check, CheckResult, Sync
from ..model import WatchedModel
from ..outcome import Outcome
from ..policy import RollbackTime
from .vote import Vote

_ALONE = Sync()


class Ranks:
    """The other ranks of a process that runs alone. `ManyRanks` is the twin that does something."""

    exist = False

    def join(self, model: WatchedModel, wrapper: Layer | None = None, is_call: bool = True) -> None:
        """Take part in the votes on a model. `wrapper` is a DataParallel or the like, which may be being called."""

    def hand_over(self, earlier: WatchedModel, later: WatchedModel) -> None:
        """Let a new watch of the same layers take an earlier one's place in the votes."""

    def forget(self, model: WatchedModel) -> None:
        """Drop all that waits on behalf of a model."""

    def may_leave(self, model: WatchedModel) -> bool:
        """Return whether a model may stop taking part in the votes now."""
        return True

    def hold_copies_of(self, model: WatchedModel) -> bool:
        """Return whether every rank has the whole model, as under DataParallel."""
        return True

    def vote_at_update(self, models: Sequence[WatchedModel]) -> bool:
        """Return whether a bad backward of these models can only be skipped with its whole update."""
        return False

    def due(self, models: Sequence[WatchedModel]) -> list[WatchedModel]:
        """Pick the models that have had a backward since the ranks last voted."""
        return []

    def sync_for_backward(
        self, models: Sequence[WatchedModel], trained: Sequence[WatchedModel], backward_entries: Sequence[Entry]
    ) -> Sync:
        """Count a backward that has just ended, and say where it stands among the ranks."""
        return _ALONE

    def sync_for_update(self, models: Sequence[WatchedModel], optimizer: object) -> Sync:
        """Say where an update stands among the ranks."""
        return _ALONE

    def time_for_rollback(self, check: Check) -> RollbackTime:
        """Say when a rollback that is decided at this check can be made."""
        return RollbackTime.NOW

    def begin_vote(self, check: Check, waiting: Sequence[Check]) -> None:
        """Start the vote at a sync point, before the check and those that are `waiting` ahead of it are read."""

    def vote(self, result: CheckResult) -> Vote:
        """Find out whether any rank has harm to act on now."""
        if result.harms:
            return Vote(result, [result])
        return Vote(result, [])

    def defer_until_vote(self, outcome: Outcome) -> bool:
        """Keep an outcome for the other ranks, if they are to hear of it later. Return whether it was kept."""
        return False

    def finish(self, check: Check) -> None:
        """End a check, and free what no later vote needs of it."""
        check.release()

    def holds_a_stop(self) -> bool:
        """Return whether this rank has decided to stop, and only waits for the others."""
        return False

    def take_held(self, only_stops: bool = False) -> list[CheckResult]:
        """Take out what waits for a vote, since none will come in time."""
        return []

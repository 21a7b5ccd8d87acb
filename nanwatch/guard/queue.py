"""Holds the checks that cannot be finished yet. There is no other place where one waits."""

from __future__ import annotations

import enum
import weakref
from typing import Any, MutableMapping, Sequence


class Until(enum.Enum):
    """What a check waits for. The comments say who owns it meanwhile, and in what form it waits."""

    # A model's `Check`: of its weights, or of a backward that the ranks vote on later.
    SCANS_FINISH = "the device has finished its scans, or a later check of the model needs its result"
    # A thread's `BackwardCheck`, under a late stop.
    UPDATE = "the thread has issued the update, or does anything else with the model"
    # The `CheckResult` of a call that raised on NaN. `retry_forward.py` has run that call again with clean values, and
    # the tape entry of that second call is the owner.
    BACKWARD = "a backward has run through the second call, so that the step can be skipped"
    # A `CheckResult` with harm, or an `Outcome` that the other ranks have yet to hear of. `ManyRanks` owns it.
    # For example, a fault under DataParallel's `no_sync`.
    SYNC_POINT = "all ranks are at a point where they vote"
    # The `CheckResult` of a backward, harmed or not. `MicroBatches` owns it.
    # For example, a pipeline's micro-batch, in which a later stage may have found harm.
    VOTE_ENDS = "the vote has shown whether its step must be replayed"


class Queue:
    """The waiting checks of each owner, oldest first.

    A check that has been read waits as its result, so `Until` says which type each state holds.
    """

    def __init__(self) -> None:
        self._waiting: dict[Until, MutableMapping[Any, list[Any]]] = {until: {} for until in Until}
        # A call whose result the program has dropped will get no backward, so its fault goes with its entry.
        self._waiting[Until.BACKWARD] = weakref.WeakKeyDictionary()

    def defer(self, check: Any, until: Until, owner: object) -> None:
        self._waiting[until].setdefault(owner, []).append(check)

    def owners(self, until: Until) -> list[Any]:
        """List the owners that have a check in this state."""
        return list(self._waiting[until])

    def has_any(self, until: Until) -> bool:
        """Return whether any owner has a check in this state."""
        return len(self._waiting[until]) > 0

    def waiting(self, until: Until, owner: object) -> Sequence[Any]:
        """List an owner's checks, and leave them waiting."""
        return tuple(self._waiting[until].get(owner, ()))

    def first(self, until: Until, owner: object) -> Any:
        """Return an owner's oldest check and leave it waiting. Return None if there is none."""
        checks = self._waiting[until].get(owner)
        if checks:
            return checks[0]
        return None

    def take_first(self, until: Until, owner: object) -> Any:
        """Take out an owner's oldest check. There must be one."""
        check = self._waiting[until][owner][0]
        self.remove(check, until, owner)
        return check

    def take_all(self, until: Until, owner: object) -> list[Any]:
        return self._waiting[until].pop(owner, [])

    def remove(self, check: Any, until: Until, owner: object) -> None:
        checks = self._waiting[until][owner]
        checks.remove(check)
        if not checks:
            del self._waiting[until][owner]

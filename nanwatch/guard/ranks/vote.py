"""The steps of a decision that involve other ranks: who made the fault, and what that rank has decided."""

from __future__ import annotations

import secrets
from typing import Any, Callable, Sequence

import paddle.distributed as dist

from ...core.plain import from_plain
from ...diagnose.incident import Diagnosis
from ...fault import Fault
from ...framework import distributed
from ...messages import say, table
from ...storage.bundle import plain_report
from ..checks.check import Check
from ..policy import Action
from .barriers import SharedStop
from .origin import NO_OFFER, Evidence, evidence_of, search

_FIELD = 1 << 18  # above any rank, age in steps, and number of layer outputs that matters


class Vote:
    """For a process that decides alone."""

    is_shared = False

    def __init__(self, cases: Sequence[Check]) -> None:
        self._cases = cases  # this rank's harmed ones, the most urgent first

    @property
    def has_cases(self) -> bool:
        """Whether this rank, or any other, has harm to act on."""
        return self.is_shared or bool(self._cases)

    def search(self, diagnose: Callable[[Check], bool]) -> Check | None:
        """This rank's diagnosed case, if it has one."""
        return next(filter(diagnose, self._cases), None)

    def elect(self, found: Check | None) -> bool:
        """Whether there is a fault."""
        self.is_origin = found is not None
        return self.is_origin

    def share(self, found: Check | None, case: Check) -> bool:
        """Give `case` the origin's report and decision. Returns whether the origin has already undone its own part."""
        assert found is not None
        case.take_verdict(found)
        return found.is_settled


class SharedVote(Vote):
    """Some rank has voted for harm. Only the origin's report travels."""

    is_shared = True

    def __init__(self, cases: Sequence[Check], steps: Sequence[Check], group: Any) -> None:
        super().__init__(cases)
        self._steps, self._group = steps, group
        self.stop: SharedStop | None = None  # set by `share`, if the ranks are to stop

    def search(self, diagnose: Callable[[Check], bool]) -> Check | None:
        return min(search(self._cases, self._steps, self._group, diagnose), key=_priority, default=None)

    def elect(self, found: Check | None) -> bool:
        offer = NO_OFFER if found is None else _priority(found)
        best = distributed.smallest(offer, self._group)
        self.is_origin = best == offer != NO_OFFER
        if self.is_origin and found is not None and evidence_of(found) > Evidence.OP and not found.is_settled:
            found.fault.notes.append(say("note.rank_unsure"))
        return best != NO_OFFER

    def share(self, found: Check | None, case: Check) -> bool:
        message = None
        if found is not None and found.action is not None and self.is_origin:
            message = [plain_report(found.fault), found.action.value, found.is_settled, secrets.token_hex(8)]
        report, action, is_settled, name = distributed.from_one_rank(message, self._group)
        if Action(action) is Action.RAISE:
            self.stop = SharedStop(name, dist.get_world_size(self._group))
        if found is not None and self.is_origin:
            case.take_verdict(found)
        else:
            case.diagnosis, case.action = Diagnosis(from_plain(Fault, table.with_sentences(report))), Action(action)
        return is_settled


def _priority(case: Check) -> int:
    """The lowest is the origin: a fault that still needs a decision, the best evidence, the oldest, the first seen."""
    needs_no_decision = case.is_settled and case.action is not Action.RAISE
    priority = needs_no_decision * len(Evidence) + evidence_of(case)
    for field in (_FIELD - 1 - (case.owner.step - case.fault.step), _first_flagged_slot(case), dist.get_rank()):
        priority = priority * _FIELD + max(0, min(field, _FIELD - 1))
    return priority


def _first_flagged_slot(case: Check) -> int:
    """Ranks that run the same layers see a value in the order in which it spreads."""
    slots = 0
    for entry in case.spent:
        if entry.readings is not None:
            flagged = [index for index, counts in entry.readings.readings.bad.items() if not counts.only_neginf]
            if flagged:
                return slots + min(flagged)
            slots += len(entry.readings.layers)
    return _FIELD

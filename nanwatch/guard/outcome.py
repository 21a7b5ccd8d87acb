"""Defines what comes of a check that has found a fault."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Sequence

from .checks.check import CheckResult
from .model import WatchedModel
from .policy import STOP, Action


@dataclass(frozen=True, eq=False)
class Outcome(CheckResult):
    """A diagnosed result, and what has been decided about it. It can wait in the queue as any other result can."""

    action: Action = STOP
    deciders: Sequence[WatchedModel] = ()  # the models whose policy that was
    # A rank may have acted on a fault alone, before the others hear of it.
    needs_action: bool = True
    needs_report: bool = True

    def carried_out(self, may_stop: bool) -> Outcome:
        """Carry out the action. Return the outcome with the action that was really taken."""
        return dataclasses.replace(self, action=self.action.carry_out(self, may_stop))


def is_settled(result: CheckResult) -> bool:
    """Return whether this rank has already acted on a result."""
    return isinstance(result, Outcome)


def is_stop(result: CheckResult | None) -> bool:
    return isinstance(result, Outcome) and result.action.stops

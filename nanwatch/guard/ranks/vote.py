"""Takes the result of a check to a decision, in a process that decides alone."""

from __future__ import annotations

from typing import Callable, Sequence

from ..checks.check import Check, CheckResult
from ..outcome import Outcome, is_settled, is_stop
from ..policy import Decision

# Is given the result that has the fault, and the check that is running.
Choose = Callable[[CheckResult, Check], Decision]


class Vote:
    """Whether there is harm to act on at a check. `harmed` are the results that have some, the most urgent first."""

    is_shared = False  # other ranks take the same action

    def __init__(self, result: CheckResult, harmed: Sequence[CheckResult]) -> None:
        self.result = result
        self._harmed = harmed

    @property
    def is_clean(self) -> bool:
        return not self._harmed

    def diagnose(self) -> CheckResult | None:
        """Return the result that has the fault, or None if none of the harm is a fault."""
        for harmed in self._harmed:
            origin = harmed.diagnose()
            if origin is not None:
                return origin
        return None

    def decide(self, origin: CheckResult, choose: Choose) -> Outcome:
        """Have an action chosen for the fault, unless that was done earlier. Return the outcome of this check."""
        if isinstance(origin, Outcome):
            decision = Decision(origin.action, deciders=origin.deciders)
        else:
            decision = choose(origin, self.result.check)
        harms = origin.harms
        if origin.check is not self.result.check and self.result.harms:
            harms = self.result.harms
        return Outcome(
            check=self.result.check,
            harms=harms,
            diagnosis=origin.diagnosis,
            action=decision.action,
            deciders=decision.deciders,
            needs_action=is_stop(origin) or not is_settled(origin),
            needs_report=not is_settled(origin),
        )

    def after_action(self, outcome: Outcome) -> None:
        """Bring the ranks into step again, once each has carried out the action."""

"""Counts one model's rollbacks, and holds the fault of one that is yet to come."""

from __future__ import annotations

from ...diagnose.incident import Diagnosis
from ...fault import RATE_FACTOR


class RollbackLog:
    """The rollbacks of one model."""

    def __init__(self) -> None:
        self.count = 0
        self.last_at = -1  # on the tape's clock
        # A finite blow-up is found only as its step is accepted, and a rank cannot roll back alone. In both cases the
        # fault waits here, and the check of the next backward takes it up.
        self.due: Diagnosis | None = None

    @property
    def next_rate_factor(self) -> float:
        return RATE_FACTOR ** (self.count + 1)

    def ask_for_one(self, diagnosis: Diagnosis) -> None:
        if self.due is None:
            self.due = diagnosis

    def forget_due(self) -> None:
        self.due = None

    def add(self, time: int) -> None:
        self.count += 1
        self.last_at = time
        self.due = None

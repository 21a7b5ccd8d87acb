"""Counts the faults that one model's run went on after, and tells of them without drowning its log."""

from __future__ import annotations

from pathlib import Path

from ..messages import say
from ..report.notices import Throttle, tell, warn
from ..report.wording import short_path, totals


class FaultCounts:
    def __init__(self) -> None:
        self.skipped = self.passed = 0
        self.ledger: Path | None = None  # the file that lists them
        self._throttle = Throttle()

    def add_skip(self, headline: str) -> None:
        self.skipped += 1
        id = "warning.skipped" if self.skipped == 1 else "warning.skipped_again"
        warn(say(id, headline=headline, count=self.skipped), self._throttle.admits())

    def add_passed(self, headline: str, is_new: bool) -> None:
        """A place that has had its report gets no second warning."""
        self.passed += 1
        if is_new:
            warn(say("warning.fault", headline=headline), is_printed=False)
        else:
            tell(say("warning.again", headline=headline, count=self.passed), is_printed=self._throttle.admits())

    def tell_totals(self, steps: int) -> None:
        for line in totals(self.skipped, self.passed, steps):
            tell(say("totals.listed", totals=line, path=short_path(str(self.ledger))) if self.ledger else line)

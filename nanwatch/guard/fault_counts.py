"""Counts the faults that one model's run went on after, and tells of them without flooding its log."""

from __future__ import annotations

from pathlib import Path

from ..fault import Rollback
from ..messages import say
from ..report.notices import Throttle, tell, warn
from ..report.wording import short_path, totals


class FaultCounts:
    """The numbers of skipped steps, of rollbacks, and of faults that were let pass."""

    def __init__(self) -> None:
        self.skipped = 0
        self._passed = 0
        self._rollbacks = 0
        self._list: Path | None = None
        self._throttle = Throttle()

    def note_list(self, path: Path | None) -> None:
        """Note the file that lists these faults."""
        self._list = path

    def add_skip(self, headline: str) -> None:
        self.skipped += 1
        if self.skipped == 1:
            message = say("warning.skipped", headline=headline, count=self.skipped)
        else:
            message = say("warning.skipped_again", headline=headline, count=self.skipped)
        warn(message, self._throttle.admits())

    def add_rollback(self, headline: str, rollback: Rollback) -> None:
        """Count a rollback. Its report has just been printed, so its warning is not."""
        self._rollbacks += 1
        message = say(
            "warning.rolled_back",
            headline=headline,
            count=rollback.count,
            step=rollback.step,
            factor=rollback.rate_factor,
        )
        warn(message, is_printed=False)

    def add_passed(self, headline: str, is_new: bool) -> None:
        """Count a fault that was let pass. A new one has just had its report printed, so its warning is not."""
        self._passed += 1
        if is_new:
            warn(say("warning.fault", headline=headline), is_printed=False)
        else:
            tell(say("warning.again", headline=headline, count=self._passed), is_printed=self._throttle.admits())

    def tell_totals(self, steps: int) -> None:
        for line in totals(self.skipped, self._passed, steps, self._rollbacks):
            if self._list is None:
                tell(line)
            else:
                tell(say("totals.listed", totals=line, path=short_path(str(self._list))))

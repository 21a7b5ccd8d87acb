"""Holds all that is known about a run from its files, and picks out what its reader needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import plain
from ..fault import Fault
from ..messages import say
from ..storage.journal import SavedJournal
from ..storage.rescue import RescueNote
from . import wording
from .ranks import Rank, describe_in_groups

VERSION = 1  # of the format that `nanwatch report --json` prints
_RESCUE_LINES_SHOWN = 8


@dataclass(frozen=True)
class SavedRun:
    """Holds the faults and the endings of all ranks of one run. It has at least one fault or one rank."""

    path: Path
    faults: list[Fault]  # the earliest first
    ranks: list[Rank]  # the likeliest cause first
    journal: SavedJournal | None  # of the first rank
    unreadable: list[str]  # a line for each file that could not be read
    skipped: int
    passed: int  # the other faults that the run went on after
    rollbacks: int
    rescues: list[RescueNote]

    @property
    def first_rank(self) -> Rank | None:
        if not self.ranks:
            return None
        return self.ranks[0]

    @property
    def has_many_ranks(self) -> bool:
        return len(self.ranks) > 1

    @property
    def main_fault(self) -> Fault | None:
        """Return the fault that ended the run. If there is none, and no rank died, return the first fault."""
        for fault in self.faults:
            if fault.action == "raise":
                return fault
        has_died = self.first_rank is not None and self.first_rank.died
        if has_died or not self.faults:
            return None
        return self.faults[0]

    @property
    def other_faults(self) -> list[Fault]:
        main_fault = self.main_fault
        return [fault for fault in self.faults if fault is not main_fault]

    @property
    def found_something(self) -> bool:
        """Tell whether anything went wrong in the run."""
        if self.faults:
            return True
        return any(rank.died or rank.ending == "stopped" for rank in self.ranks)

    @property
    def environment(self) -> dict[str, str]:
        if self.journal is None:
            return {}
        return self.journal.meta.environment

    @property
    def _onset(self) -> int | None:
        if self.journal is None:
            return None
        return self.journal.note.onset

    def other_rank_lines(self) -> list[str]:
        """Return lines that say how the ranks after the first ended."""
        return describe_in_groups(self.ranks[1:])

    def facts(self) -> list[str]:
        """Return lines with what else the reader needs, besides the faults and how the run ended."""
        first = self.first_rank
        if first is None:
            return wording.totals(self.skipped, self.passed, 0, self.rollbacks)

        lines = []
        if first.loader_exception:
            lines.append(say("loader_exception", error=first.loader_exception))
        if first.thread_exception:
            lines.append(say("thread_exception", thread=first.thread, error=first.thread_exception))
        if self.main_fault is None:  # a fault's report has its own lead-up
            lines += wording.lead_up(first.lead_up)
        last_step = max(rank.step for rank in self.ranks)
        lines += wording.totals(self.skipped, self.passed, last_step, self.rollbacks)
        if first.batch:
            lines.append(say("crashed_batch", path=wording.short_path(first.batch)))
        checkpoints = [rank.last_checkpoint for rank in self.ranks if rank.last_checkpoint]
        if checkpoints:
            lines.append(wording.last_checkpoint(checkpoints[0], self._onset))
        return lines

    def rescue_lines(self) -> list[str]:
        """Return what the rescue notes say. A line that several ranks wrote appears once."""
        lines = []
        for note in self.rescues:
            lines += note.lines
        return list(dict.fromkeys(lines))[:_RESCUE_LINES_SHOWN]

    def next_step(self) -> str | None:
        """Return advice for a run that died, unless a fault ended it: that has its own advice.

        The advice depends only on how the run ended. Growth before that is shown, but it is no evidence of why.
        """
        first = self.first_rank
        if self.main_fault is not None or first is None or not first.died:
            return None
        if first.loader_exception:
            advice = say("advice.loader")
        elif first.ending in ("killed", "SIGKILL", "SIGTERM"):
            advice = say("advice.from_outside")
        elif first.ending == "exception":
            advice = say("advice.exception")
        elif first.ending == "a signal":
            advice = say("advice.some_signal")
        else:
            advice = say("advice.native_crash")
        return say("next", advice=advice)

    def to_dict(self) -> dict[str, Any]:
        """Return what `nanwatch report --json` prints."""
        steps = []
        if self.journal is not None:
            steps = [_step_as_dict(row) for row in self.journal.rows]
        return {
            "format": "nanwatch-postmortem",
            "version": VERSION,
            "path": str(self.path),
            "faults": [fault.to_dict() for fault in self.faults],
            "ranks": plain.to_plain(self.ranks),
            "steps": plain.to_plain(steps),
            "environment": self.environment,
            "unreadable": self.unreadable,
            "skipped": self.skipped,
            "passed": self.passed,
            "rollbacks": self.rollbacks,
            "rescues": plain.to_plain(self.rescues),
        }


def _step_as_dict(row: Any) -> dict[str, Any]:
    """Return the scalars of a journal's row. A learning rate or a loss scale is NaN there if it is unknown."""
    step = {name: row[name].item() for name in ("step", "loss", "learning_rate", "loss_scale")}
    for name in ("learning_rate", "loss_scale"):
        if math.isnan(step[name]):
            step[name] = None
    return step

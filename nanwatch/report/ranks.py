"""Describes how each rank of a run ended."""

from __future__ import annotations

import socket
from collections import defaultdict
from dataclasses import dataclass, field

from ..messages import say, say_if_known
from . import wording

# Any other ending comes before these. When one rank dies, the launcher sends SIGTERM to the others.
_ORDER_OF_ENDINGS = {"SIGTERM": 1, "stopped": 2, "running": 3, "finished": 4}

_GROUPS_SHOWN = 8
_NUMBERS_SHOWN = 6


@dataclass(frozen=True)
class Rank:
    """Says how one process ended, and where it was then. `nanwatch report --json` prints these fields."""

    rank: int
    # "finished", "running", "stopped", "exception", "killed", "a signal", or a signal's or a Windows exception's name
    ending: str
    step: int
    running: str  # one of the journal's `PASSES`
    layer_stack: list[str]  # the layers that were running, outermost first
    model: str = ""
    host: str = ""
    exception: str | None = None
    site: str | None = None
    last_checkpoint: str | None = None
    time: float = 0.0  # when it ended, or was last seen
    lead_up: list[str] = field(default_factory=list)
    position: dict[str, int] = field(default_factory=dict)
    loader_exception: str | None = None
    thread_exception: str | None = None
    thread: str | None = None
    batch: str | None = None  # the file that holds the inputs of the step that raised

    @property
    def died(self) -> bool:
        return self.ending not in ("finished", "running", "stopped")

    def sort_key(self) -> tuple[int, bool, float, int]:
        """Return a key that is smallest for the rank that most likely caused the others to end.

        Of several crashes the earliest comes first, since the other ranks may abort later in a collective.
        """
        order = _ORDER_OF_ENDINGS.get(self.ending, 0)
        was_idle = self.running == "between passes" and not self.layer_stack
        only_waited = was_idle and self.ending in _ORDER_OF_ENDINGS
        return order, only_waited, self.time, self.rank

    def headline(self, many_ranks: bool) -> str:
        """Return a whole sentence about how it ended."""
        if many_ranks:
            return say("ending.of_rank", rank=self.rank, ending=self.describe())
        return say("ending.of_run", rank=self.rank, ending=self.describe())

    def describe(self) -> str:
        """Return words such as "died of SIGFPE at step 7, in forward of Net"."""
        if self.ending in ("finished", "stopped"):
            return say(f"ending.{self.ending}")
        during = say_if_known(f"pass.{self.running}", self.running)
        if self.layer_stack:
            during = say("pass.of", during=during, layers=" > ".join(self.layer_stack))
        when = wording.when(self.step, self.position)
        return say("ending.at", what=self._describe_ending(), when=when, during=during)

    def _describe_ending(self) -> str:
        if self.ending == "a signal":
            return say("ending.signal", signal=say("ending.some_signal"))
        if self.ending == "killed" and self.host not in ("", socket.gethostname()):
            id = "ending.elsewhere"  # a process on another machine may still be running
        else:
            id = f"ending.{self.ending}"
        died_of_signal = say("ending.signal", signal=self.ending)
        return say_if_known(id, died_of_signal, exception=self.exception, host=self.host)


def describe_in_groups(ranks: list[Rank]) -> list[str]:
    """Return one line for each group of ranks that ended in the same way at the same step."""
    by_ending = defaultdict(list)
    for rank in ranks:
        by_ending[rank.ending, rank.step].append(rank)
    groups = list(by_ending.values())
    lines = [_describe_group(group) for group in groups[:_GROUPS_SHOWN]]
    if len(groups) > _GROUPS_SHOWN:
        lines.append(say("ranks.more", count=len(groups) - _GROUPS_SHOWN))
    return lines


def _describe_group(group: list[Rank]) -> str:
    numbers = sorted(rank.rank for rank in group)
    if len(numbers) == 1:
        id = "ranks.one"
    elif len(numbers) <= _NUMBERS_SHOWN:
        id = "ranks.some"
    else:
        id = "ranks.many"
    return say(id, numbers=numbers[:_NUMBERS_SHOWN], more=len(numbers) - _NUMBERS_SHOWN, ending=group[0].describe())

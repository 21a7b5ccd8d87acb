"""Tells which checkpoint is the newest: by the steps in the names within a run, and by the time otherwise."""

from __future__ import annotations

from collections import defaultdict
from typing import Hashable, Iterable, NamedTuple, Sequence

from . import names
from .names import Name

# Settles a tie in time. A numbered checkpoint has 0.
_LATENESS = {"best": -1, "last": 1, "latest": 1, "final": 2}
_LATEST_WORDS = frozenset({"last", "latest"})


class Progress(NamedTuple):
    """Says which run a checkpoint's path names, and how far that run had come."""

    run: Hashable
    counts: dict[str, tuple[float, ...]]  # by unit, the most significant first
    date: str  # beside the step, it is either that of the save or that of the run's start
    occasions: tuple[str, ...]

    @property
    def series(self) -> Hashable:
        """Return a key that is the same for checkpoints that count alike in one run."""
        return self.run, tuple(self.counts), bool(self.date)

    @property
    def position(self) -> tuple[str, tuple[tuple[float, ...], ...]]:
        """Return its sort key within its series."""
        if not self.counts:
            return "", ()
        return self.date, tuple(self.counts.values())

    @property
    def is_named_latest(self) -> bool:
        """Tell whether its name says only that it is the run's last save so far."""
        if self.counts or self.date or not self.occasions:
            return False
        return self.occasions[-1] in _LATEST_WORDS  # the file's own word counts before its folder's

    def is_ahead_of(self, other: Progress) -> bool:
        """Compare two of one run by the units that both have."""
        shared = [unit for unit in self.counts if unit in other.counts]
        return [self.counts[unit] for unit in shared] > [other.counts[unit] for unit in shared]


class Candidate(NamedTuple):
    """Describes a checkpoint that may be recommended."""

    path: str
    modified: float
    progress: Progress


def progress_of(folders: Sequence[str], file: Name) -> Progress:
    """Read the run and the step from a checkpoint's folders, outermost first, and from its file's name."""
    path = [names.read(folder) for folder in folders]
    path.append(file)
    start = _index_of_step(path)
    counters = list(path[start].counters)
    date = path[start].date
    if start > 0 and _repeats(path[start - 1], path[start]):
        start -= 1
    while counters and start > 0 and _counts_above(path[start - 1], counters):
        start -= 1
        counters += path[start].counters
    counts = {}
    for unit in names.UNITS:
        values = tuple(counter.value for counter in counters if counter.unit == unit)
        if values:
            counts[unit] = values

    run_names = []
    occasions: list[str] = []
    for name in path[start:]:
        if any(name.run):
            run_names.append(name.run)
        occasions += name.occasions
    run = (tuple(folders[:start]), tuple(run_names))
    return Progress(run, counts, date, tuple(occasions))


def _index_of_step(path: list[Name]) -> int:
    """Find the innermost name that says when. Far from the file, a number needs a unit for that."""
    file = len(path) - 1
    for index in range(file, -1, -1):
        name = path[index]
        if name.has_unit:
            return index
        if index >= file - 1 and name.counters:
            return index
    if file > 0 and path[file - 1].occasions:
        return file - 1
    return file


def _repeats(folder: Name, inner: Name) -> bool:
    """Tell whether a folder gives the same step again, as in `epoch_5/model_5`."""
    if not folder.counters or (inner.has_unit and not folder.has_unit):
        return False
    return {counter.value for counter in folder.counters} <= {counter.value for counter in inner.counters}


def _counts_above(folder: Name, counters: list[names.Counter]) -> bool:
    """Tell whether a folder is one more level of counting, as in `epoch_3/step_500`."""
    taken = {names.NUMBER, *(counter.unit for counter in counters)}
    return folder.is_only_counters and taken.isdisjoint(counter.unit for counter in folder.counters)


def newest(candidates: Iterable[Candidate]) -> Candidate | None:
    """Take the furthest checkpoint of each run, and of those the one that was written last."""
    series: dict[Hashable, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        series[candidate.progress.series].append(candidate)
    runs: dict[Hashable, list[Candidate]] = defaultdict(list)
    for members in series.values():
        furthest = max(members, key=lambda member: (member.progress.position, _by_time(member)))
        runs[furthest.progress.run].append(furthest)
    finalists = []
    for members in runs.values():
        leaders = _not_overtaken(members)
        if leaders:
            finalists += leaders
        else:  # their units contradict each other, so only the time can decide
            finalists += members
    return max(finalists, key=_by_time, default=None)


def _not_overtaken(run: list[Candidate]) -> list[Candidate]:
    """Return the checkpoints that no other of the run is ahead of."""
    leaders = []
    for candidate in run:
        if not any(other.progress.is_ahead_of(candidate.progress) for other in run):
            leaders.append(candidate)
    return leaders


def _by_time(candidate: Candidate) -> tuple[float, int, list[str]]:
    """Return a sort key that is largest for the checkpoint that was written last."""
    lateness = sum(_LATENESS[word] for word in candidate.progress.occasions)
    return candidate.modified, lateness, names.natural_order(candidate.path)

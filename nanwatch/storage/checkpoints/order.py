"""Tells which checkpoint is the newest: by the steps in the names within a run, and by the time otherwise."""

from __future__ import annotations

from collections import defaultdict
from typing import Hashable, Iterable, NamedTuple, Sequence

from . import names
from .names import Name

# Settles a tie in time. A numbered checkpoint has 0.
_LATENESS = {"best": -1, "last": 1, "latest": 1, "final": 2}


class Progress(NamedTuple):
    """The run that a checkpoint's path names, and how far that run had come."""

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

    def is_ahead_of(self, other: Progress) -> bool:
        """Compare two of one run by the units that both have."""
        shared = [unit for unit in self.counts if unit in other.counts]
        return [self.counts[unit] for unit in shared] > [other.counts[unit] for unit in shared]


class Candidate(NamedTuple):
    """A checkpoint that may be recommended."""

    path: str
    modified: float
    progress: Progress


def progress_of(folders: Sequence[str], file: Name) -> Progress:
    """Read the run and the step from a checkpoint's folders, outermost first, and from its file's name."""
    path = [*map(names.read, folders), file]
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
    run = tuple(name.run for name in path[start:] if any(name.run))
    occasions = tuple(word for name in path[start:] for word in name.occasions)
    return Progress((tuple(folders[:start]), run), counts, date, occasions)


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
        furthest = max(members, key=lambda each: (each.progress.position, _by_time(each)))
        runs[furthest.progress.run].append(furthest)
    finalists = []
    for members in runs.values():
        finalists += _not_overtaken(members) or members
    return max(finalists, key=_by_time, default=None)


def _not_overtaken(run: list[Candidate]) -> list[Candidate]:
    return [each for each in run if not any(other.progress.is_ahead_of(each.progress) for other in run)]


def _by_time(candidate: Candidate) -> tuple[float, int, list[str]]:
    lateness = sum(_LATENESS[word] for word in candidate.progress.occasions)
    return candidate.modified, lateness, names.natural_order(candidate.path)

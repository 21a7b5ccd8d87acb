"""What a scan reports."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.arrays import Counts

NOT_MEASURED = -1  # the kind of a slot whose peak is known only if it is bad
WIDTHS = (2, 2, 4, 8)  # bytes, by kind


class Readings(NamedTuple):
    """One entry per slot. Lists, since a NumPy call that runs once a step finds its code cold and costs 10 us."""

    peaks: list[float]  # the largest finite magnitude
    scalars: list[float]  # the value itself, for a tensor of one element
    kinds: list[int]
    bad: dict[int, Counts]  # for the slots that hold a non-finite value

    def as_number(self, slot: int) -> float:
        """The value of a tensor of one element. A larger one goes by its peak, or by the worst value in it."""
        if slot in self.bad:
            counts = self.bad[slot]
            if counts.nan:
                return math.nan
            return math.inf if counts.posinf else -math.inf
        value, peak = self.scalars[slot], self.peaks[slot]
        return value if value == -peak else peak

    def part(self, start: int, end: int) -> Readings:
        """The slots from `start` to `end`, numbered from 0."""
        bad = self.bad
        if len(bad) > end - start:
            bad = {slot: bad[slot] for slot in range(start, end) if slot in bad}
        bad = {slot - start: counts for slot, counts in bad.items() if start <= slot < end} if bad else {}
        return Readings(self.peaks[start:end], self.scalars[start:end], self.kinds[start:end], bad)

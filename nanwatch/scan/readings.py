"""Holds what a scan has found."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.arrays import Counts

NOT_MEASURED = -1  # the kind of a tensor whose peak is known only if the tensor is non-finite
WIDTHS = (2, 2, 4, 8)  # the bytes in one element, by kind


class Readings(NamedTuple):
    """Holds the results for some tensors, each at the index that the tensor had in the scan.

    These are lists and not arrays. A NumPy call that runs once a step finds its code out of the cache, and costs 10 us.
    """

    peaks: list[float]  # the largest finite magnitude
    scalars: list[float]  # the value itself, for a tensor of one element
    kinds: list[int]
    bad: dict[int, Counts]  # only for the tensors that hold a non-finite value

    def as_number(self, index: int) -> float:
        """Return the value of a tensor of one element. For a larger one, return its peak or its worst value."""
        if index in self.bad:
            counts = self.bad[index]
            if counts.nan:
                return math.nan
            if counts.posinf:
                return math.inf
            return -math.inf
        peak = self.peaks[index]
        value = self.scalars[index]
        if value == -peak:
            return value
        return peak

    def part(self, start: int, end: int) -> Readings:
        """Return the results from `start` up to `end`, numbered from 0."""
        bad = {}
        if len(self.bad) > end - start:  # go through whichever is shorter
            bad = {index - start: self.bad[index] for index in range(start, end) if index in self.bad}
        elif self.bad:
            bad = {index - start: counts for index, counts in self.bad.items() if start <= index < end}
        return Readings(self.peaks[start:end], self.scalars[start:end], self.kinds[start:end], bad)

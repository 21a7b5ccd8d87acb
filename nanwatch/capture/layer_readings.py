"""Pairs the layers of one call with the scan results of their outputs."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..core.arrays import Counts
from ..scan.readings import Readings
from .inventory import LayerInfo


class LayerReadings(NamedTuple):
    """Holds the results for the outputs of the layers in one call, in the order in which they returned."""

    layers: Sequence[LayerInfo]
    readings: Readings

    def flagged(self) -> list[tuple[LayerInfo, Counts]]:
        """List the layers whose outputs were non-finite, in order, with their counts."""
        return [(self.layers[index], counts) for index, counts in sorted(self.readings.bad.items())]

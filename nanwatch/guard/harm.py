"""Reads the harm out of a sealed step's scans."""

from __future__ import annotations

from typing import Sequence

from ..capture.record import Group, Sink
from ..diagnose.incident import Harm
from ..scan.readings import Readings


def find_harm(groups: Sequence[Group], readings: Sequence[Readings]) -> list[Harm]:
    """Every non-finite tensor, the one nearest to its cause first: NaN before Inf, the last layer's gradient first."""
    harms = []
    for group, read in zip(groups, readings):
        if not read.bad or group.sink is Sink.MEASURED:
            continue
        found = [_harm(group, read, slot) for slot in sorted(read.bad, reverse=group.sink is Sink.GRADIENT)]
        if group.sink is Sink.OUTPUT:
            found.sort(key=lambda harm: not harm.counts.nan)
        harms += found
    return harms


def _harm(group: Group, read: Readings, slot: int) -> Harm:
    item = group.items[slot] if group.items else None
    source = group.sources[slot] if group.sources else None
    inventory = item.layer.inventory if item else group.inventory
    measured = read.bad[slot], read.peaks[slot]
    return Harm(group.sink, group.name_at(slot), group.tensors[slot], *measured, item, inventory, source)

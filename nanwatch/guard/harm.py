"""Reads the harm out of a sealed step's scans."""

from __future__ import annotations

from typing import Sequence

from ..capture.record import ScanGroup, TensorRole
from ..diagnose.incident import Harm
from ..scan.readings import Readings


def find_harm(groups: Sequence[ScanGroup], readings: Sequence[Readings]) -> list[Harm]:
    """Every non-finite tensor, the one nearest to its cause first: NaN before Inf, the last layer's gradient first."""
    harms = []
    for group, read in zip(groups, readings):
        if not read.bad or group.role is TensorRole.MEASURED:
            continue
        found = [_harm(group, read, index) for index in sorted(read.bad, reverse=group.role is TensorRole.GRADIENT)]
        if group.role is TensorRole.OUTPUT:
            found.sort(key=lambda harm: not harm.counts.nan)
        harms += found
    return harms


def _harm(group: ScanGroup, read: Readings, index: int) -> Harm:
    slot = group.slots[index] if group.slots else None
    source = group.sources[index] if group.sources else None
    inventory = slot.layer.inventory if slot else group.inventory
    measured = read.bad[index], read.peaks[index]
    return Harm(group.role, group.name_at(index), group.tensors[index], *measured, slot, inventory, source)

"""Reads the non-finite tensors out of the results of scans."""

from __future__ import annotations

from typing import Sequence

from ..capture.record import ScanGroup, Scans, TensorRole
from ..diagnose.incident import Harm
from ..scan.readings import Readings


def find_harm(groups: Sequence[ScanGroup], readings: Sequence[Readings]) -> list[Harm]:
    """List every non-finite tensor, with the one nearest to its cause first.

    So the last layer's gradient comes first among gradients, and NaN comes before Inf among outputs.
    """
    harms = []
    for group, read in zip(groups, readings):
        if not read.bad or group.role is TensorRole.MEASURED:
            continue
        indices = sorted(read.bad, reverse=group.role is TensorRole.GRADIENT)
        found = [_harm_at(index, group, read) for index in indices]
        if group.role is TensorRole.OUTPUT:
            found.sort(key=lambda harm: not harm.counts.nan)
        harms += found
    return harms


def harm_in(scans: Scans) -> list[Harm]:
    """Wait for the scans, and list every non-finite tensor that they found."""
    return find_harm(scans.groups, scans.read())


def _harm_at(index: int, group: ScanGroup, readings: Readings) -> Harm:
    slot = None
    if group.slots:
        slot = group.slots[index]
    source = None
    if group.sources:
        source = group.sources[index]
    inventory = group.inventory
    if slot is not None:
        inventory = slot.layer.inventory
    return Harm(
        role=group.role,
        name=group.name_at(index),
        tensor=group.tensors[index],
        counts=readings.bad[index],
        peak=readings.peaks[index],
        slot=slot,
        inventory=inventory,
        source=source,
    )

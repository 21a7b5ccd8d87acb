"""Checks whether a replay computed what the real step did. `playback.py` has the rules that these checks serve."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple, Sequence

import numpy as np

from ..capture.inventory import LayerInfo
from ..capture.layer_readings import LayerReadings
from ..core.arrays import Counts
from ..framework import tensors
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from ..scan.readings import NOT_MEASURED
from .graph import Value, kinds_of, tolerance_of

_MAX_COMPARED_BYTES = 1 << 20  # a larger result is compared by its scan alone


class Mismatch(NamedTuple):
    """Says where the layer outputs of a replay first differ from those of the real step."""

    layer: LayerInfo | None = None  # the layer, if its real output was non-finite
    values: Sequence[Value] = ()  # the replay's outputs of that layer, none of which matched


def are_equal(replayed: Tensor, real: Tensor) -> bool:
    """Return whether two tensors are as close as two runs of the same kernels can be expected to be."""
    if replayed.shape != real.shape or replayed.dtype != real.dtype:
        return False
    readings = scan_now([replayed, real])
    replayed_peak = readings.peaks[0]
    real_peak = readings.peaks[1]
    tolerance = tolerance_of(tensors.name_of_dtype(real.dtype)) * real_peak
    if tensors.size_of(real) > _MAX_COMPARED_BYTES:
        has_same_peak = abs(replayed_peak - real_peak) <= tolerance
        return has_same_peak and readings.bad.get(0) == readings.bad.get(1)
    with np.errstate(all="ignore"):
        replayed_data = tensors.to_host(replayed).data
        real_data = tensors.to_host(real).data
        if replayed_data.shape != real_data.shape:
            return False
        return np.allclose(replayed_data, real_data, rtol=0, atol=tolerance, equal_nan=True)


def first_mismatch(real: LayerReadings, replayed: list[tuple[LayerInfo, list[Value]]]) -> Mismatch | None:
    """Compare the layer outputs of a replayed call with the scans of the real call. Return None if they match.

    The scan skips some outputs. So each one that it read is searched for among the replay's, in order.
    """
    remaining: dict[LayerInfo, deque[Value]] = defaultdict(deque)
    for layer, values in replayed:
        remaining[layer].extend(values)
    bad_in_replay = {layer for layer, values in remaining.items() if kinds_of(values)}

    readings = real.readings
    for index, layer in enumerate(real.layers):
        if readings.kinds[index] == NOT_MEASURED:
            continue
        candidates = remaining[layer]
        if _drop_through_match(candidates, readings.peaks[index], readings.bad.get(index)):
            continue
        if index in readings.bad:
            return Mismatch(layer, list(candidates))
        return Mismatch(None, list(candidates))

    bad_in_step = {layer for layer, _ in real.flagged()}
    finite_in_step = set(real.layers) - bad_in_step
    if bad_in_replay & finite_in_step:
        return Mismatch()
    return None


def _drop_through_match(candidates: deque[Value], peak: float, counts: Counts | None) -> bool:
    """Remove the first value that matches a scan, and those before it. Return whether there was one."""
    for position, value in enumerate(candidates):
        if value.agrees_with(peak, counts):
            for _ in range(position + 1):
                candidates.popleft()
            return True
    return False

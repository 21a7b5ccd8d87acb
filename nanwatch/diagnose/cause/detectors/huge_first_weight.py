"""Detects a layer that began with a huge weight. Its gradients then make the other weights grow at any rate."""

from __future__ import annotations

import numpy as np

from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation
from ..largest_inputs import VERY_LARGE


def detect(evidence: GrowthEvidence) -> Explanation | None:
    history = evidence.incident.run_history
    peaks = history.first_peaks
    if len(peaks) < 2 or history.first_gradient <= VERY_LARGE:
        return None
    name = max(peaks, key=lambda each: peaks[each])
    usual = float(np.median([peak for other, peak in peaks.items() if other != name]))
    if peaks[name] <= VERY_LARGE * max(usual, 1.0):
        return None
    return evidence.explain(CauseKind.WEIGHTS, "huge_first_weight", None, name, peak=peaks[name], usual=usual)

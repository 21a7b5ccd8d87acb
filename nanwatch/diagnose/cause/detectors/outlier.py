"""Detects elements of the batch that are far larger than the largest of most samples."""

from __future__ import annotations

import numpy as np

from ...experiments import is_real
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain

_OUTLIER = 30.0  # times the usual size of a sample's largest element
_MAX_INPUTS_TRIED = 3
_MIN_SAMPLES = 3


def detect(evidence: SizeEvidence) -> Explanation | None:
    if not evidence.is_sensitive_to_size:
        return None
    step_inputs = evidence.step_inputs
    inputs = [value for value in evidence.ancestors if is_real(value) and step_inputs.starts_the_batch(value)]
    inputs.sort(key=lambda value: -value.peak)
    for value in inputs[:_MAX_INPUTS_TRIED]:
        data = evidence.experiments.array(value).data
        sizes = np.where(np.isfinite(data), np.abs(data), 0)
        usual = usual_peak(sizes)
        if usual > 0 and value.peak >= _OUTLIER * max(usual, 1.0):
            name = step_inputs.name_of(value)
            explanation = explain(CauseKind.BATCH, "outlier", subject=name, peak=value.peak, usual=usual)
            return explanation.in_elements(value, sizes >= min(value.peak, _OUTLIER * usual))
    return None


def usual_peak(sizes: np.ndarray) -> float:
    """Return the median of the samples' peaks. With too few samples for that, return the median of all elements."""
    peaks = sizes.ravel()
    if sizes.ndim and len(sizes) >= _MIN_SAMPLES:
        peaks = sizes.reshape(len(sizes), -1).max(axis=1)
    if not peaks.size:
        return 0.0
    return float(np.median(peaks))

"""Measures how far the outputs of a pass are from those of float32."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from . import masks

Outputs = Sequence[np.ndarray]


def relative_error(reference: Outputs | None, outputs: Outputs | None) -> float | None:
    """Return the largest difference over the largest value, in the worst floating-point output. None is unknown."""
    errors = [
        _error_of(expected, found) for expected, found in _pairs(reference, outputs) if expected.dtype.kind == "f"
    ]
    return max(errors, default=None)


def other_changes(reference: Outputs | None, outputs: Outputs | None) -> list[str]:
    """Describe the differences that `relative_error` does not measure."""
    if reference is None or outputs is None:
        return []
    if not _have_same_shapes(reference, outputs):
        return ["The outputs have other shapes than in float32, so their error is unknown."]
    changed = 0
    total = 0
    for expected, found in _pairs(reference, outputs):
        if expected.dtype.kind in "iub":
            changed += int((expected != found).sum())
            total += expected.size
    if changed:
        return [f"{changed} of {total} integer outputs differ from float32's."]
    return []


def _have_same_shapes(reference: Outputs, outputs: Outputs) -> bool:
    return [array.shape for array in reference] == [array.shape for array in outputs]


def _pairs(reference: Outputs | None, outputs: Outputs | None) -> list[tuple[np.ndarray, np.ndarray]]:
    if reference is None or outputs is None or not _have_same_shapes(reference, outputs):
        return []
    return list(zip(reference, outputs))


def _error_of(expected: np.ndarray, found: np.ndarray) -> float:
    counted = np.isfinite(expected) & ~(masks.masked_elements(expected) & (found < 0))
    expected = expected[counted].astype("float64")
    found = found[counted].astype("float64")
    if not np.isfinite(found).all():
        return math.inf
    difference = float(np.abs(found - expected).max(initial=0))
    size = float(np.abs(expected).max(initial=0))
    if size == 0:
        return difference
    return difference / size

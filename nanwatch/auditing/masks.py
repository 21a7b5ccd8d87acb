"""Tells masks from other large values.

A value that looks like a mask is only suspected. The ledger follows it, and reports it if an op uses it as a number.
"""

from __future__ import annotations

import math

import numpy as np

from ..core import traits
from .data import LARGEST

# Ops through which a mask may pass, and ops that may end it.
CARRIERS = traits.MASK_CARRIERS | traits.SELECTORS
ABSORBERS = (
    traits.SOFTMAXES
    | traits.SELECTORS
    | traits.MOVERS
    | {"exp", "sigmoid", "max", "min", "amax", "amin", "pool2d", "pool3d", "max_pool2d_with_index", "sort", "argsort"}
)

_LARGE = 1000.0  # scores that a mask is added to are smaller than this
_ANY_VALUE_FROM = 1e8
_MAX_LEVELS = 3  # masks may be added to each other
_TOLERANCE = 0.01


def looks_like_mask(values: np.ndarray) -> bool:
    """Return whether the large values of an array have one sign, and are a few multiples of one round number."""
    with np.errstate(all="ignore"):
        large = values[np.isfinite(values) & (np.abs(values) >= _LARGE)].astype("float64")
    if large.size == 0 or large.min() < 0 < large.max():
        return False
    unit = float(np.abs(large).min())
    multiples = np.abs(large) / unit
    if multiples.max() > _MAX_LEVELS + _TOLERANCE or np.abs(multiples - multiples.round()).max() > _TOLERANCE:
        return False
    if unit >= _ANY_VALUE_FROM:
        return True
    round_numbers = (10.0 ** round(math.log10(unit)), LARGEST["float16"], 2 * LARGEST["float16"])
    return any(math.isclose(unit, number, rel_tol=_TOLERANCE) for number in round_numbers)


def fully_masked_rows(scores: np.ndarray, axis: int) -> np.ndarray:
    """Mark the elements of each row that holds only -Inf."""
    rows = np.isneginf(scores).all(axis=axis, keepdims=True)
    return np.broadcast_to(rows, scores.shape)


def masked_elements(values: np.ndarray) -> np.ndarray:
    """Mark the elements of an output that are a mask, as in masked logits. Some others must be left."""
    with np.errstate(all="ignore"):
        masked = np.isneginf(values)
        if looks_like_mask(values):
            masked = values <= -_LARGE
    if masked.all():
        return np.zeros(values.shape, bool)
    return masked

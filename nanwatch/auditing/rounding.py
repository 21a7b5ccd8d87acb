"""Measures float32 arrays, and rounds them as a half-precision type does.

Paddle's own cast is not used, since on the CPU that of Paddle 2.6 truncates.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .data import LARGEST

# The smallest magnitude that rounds to Inf
LIMITS = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": math.inf}

_CHUNK = 1 << 15  # so many elements stay in the cache between the steps of a rounding
_EXPONENT_BITS = np.uint32(0x7F800000)
_SMALLEST_NORMAL = np.float32(2.0**-14)
_LARGEST_POWER = np.float32(2.0**15)
_SHIFT = np.float32(1.5 * 2.0**13)  # float32 has 13 more bits of fraction than float16


class Reading(NamedTuple):
    """Says how large an array's finite values are, and whether it has others."""

    peak: float = 0.0
    has_nan: bool = False
    has_inf: bool = False

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_inf)

    def joined(self, other: Reading) -> Reading:
        return Reading(max(self.peak, other.peak), self.has_nan or other.has_nan, self.has_inf or other.has_inf)


def read(values: np.ndarray) -> Reading:
    """Measure an array that is not empty."""
    with np.errstate(all="ignore"):
        highest = float(values.max())
        lowest = float(values.min())
    if math.isfinite(highest) and math.isfinite(lowest):
        return Reading(max(highest, -lowest))
    peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    return Reading(peak, math.isnan(highest), bool(np.isinf(values).any()))


def round_in_place(values: np.ndarray, dtype: str) -> None:
    """Round a contiguous array to the nearest values of the type, with ties to even. What is too large stays finite."""
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            if dtype == "float16":
                _round_to_float16(chunk)
            else:
                _round_to_bfloat16(chunk)


def overflow_in_place(values: np.ndarray, dtype: str) -> None:
    """Turn what is too large for the type into Inf, in a rounded array."""
    with np.errstate(all="ignore"):
        np.copyto(values, np.copysign(np.float32("inf"), values), where=np.abs(values) > LARGEST[dtype])


def _round_to_float16(chunk: np.ndarray) -> None:
    """Add and subtract a number that pushes the spare bits out. This is several times faster than NumPy's cast."""
    shift = (chunk.view("uint32") & _EXPONENT_BITS).view("float32")
    np.clip(shift, _SMALLEST_NORMAL, _LARGEST_POWER, out=shift)
    shift *= _SHIFT
    rounded = chunk + shift
    rounded -= shift
    np.copysign(rounded, chunk, out=chunk)


def _round_to_bfloat16(chunk: np.ndarray) -> None:
    bits = chunk.view("uint32")
    is_odd = (bits >> 16) & 1
    rounded = ((bits + is_odd + 0x7FFF) & 0xFFFF0000).view("float32")
    np.copyto(chunk, rounded, where=np.isfinite(chunk) & np.isfinite(rounded))

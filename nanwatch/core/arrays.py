"""Holds tensors that were copied to the host. Their ranges are computed here, so no suspect device checks itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The machine epsilon and the largest finite value of each type.
FLOAT_TYPES = {
    "float16": (2.0**-10, 65504.0),
    "bfloat16": (2.0**-7, 3.3895e38),
    "float32": (2.0**-23, 3.4028e38),
    "float64": (2.0**-52, 1.7976e308),
    "complex64": (2.0**-23, 3.4028e38),
    "complex128": (2.0**-52, 1.7976e308),
}
HALF_TYPES = ("float16", "bfloat16")

# The element types that are scanned, numbered as in kernel.cu and the journal. A complex number counts as two reals.
F16 = 0
BF16 = 1
F32 = 2
F64 = 3
KIND_NAMES = ("float16", "bfloat16", "float32", "float64")

_HARMLESS_VALUE = 0.5  # it lies inside the domain of every common op

# A bfloat16 is the upper half of a float32.
_DROPPED_BITS = 16
_JUST_UNDER_HALF = 0x7FFF  # of the last bit that is kept
_BFLOAT16_NAN = 0x7FC0


class Counts(NamedTuple):
    """How many elements of a tensor are not finite."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    @property
    def only_neginf(self) -> bool:
        """Whether there is no NaN and no +Inf."""
        return not (self.nan or self.posinf)


@dataclass
class Array:
    """Values, and Paddle's name for their type. NumPy has no bfloat16, so such values are stored as float32."""

    data: np.ndarray
    dtype: str

    @classmethod
    def empty(cls) -> Array:
        return cls(np.zeros(0, "float32"), "float32")

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    def bad(self) -> np.ndarray:
        """Return the mask of the elements that are not finite."""
        return ~np.isfinite(self.data)

    def cleaned(self) -> Array:
        """Return a copy that has a harmless value in place of each non-finite element."""
        return self._harmless_where(self.bad())

    def levelled(self) -> Array:
        """Return a copy that has a harmless value in place of each finite element."""
        return self._harmless_where(~self.bad())

    def _harmless_where(self, mask: np.ndarray) -> Array:
        if not self.is_float:
            return self
        harmless = self.data.dtype.type(_HARMLESS_VALUE)
        return Array(np.where(mask, harmless, self.data), self.dtype)

    def astype(self, dtype: str) -> Array:
        """Return the values rounded to another type. An overflow gives Inf, with no warning."""
        with np.errstate(all="ignore"):
            if dtype == "bfloat16":
                return Array(from_bfloat16(to_bfloat16(self.data)), dtype)
            return Array(self.data.astype(dtype, copy=False), dtype)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Return the float32 values of an array of bfloat16 bits."""
    widened = bits.astype(np.uint32) << np.uint32(_DROPPED_BITS)
    return np.asarray(widened).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Return the bits of the nearest bfloat16 values. A tie goes to the even one."""
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    last_kept_bit = (bits >> _DROPPED_BITS) & 1
    rounded = (bits + _JUST_UNDER_HALF + last_kept_bit) >> _DROPPED_BITS
    return np.where(np.isnan(values), _BFLOAT16_NAN, rounded).astype(np.uint16)


def count_bad(values: np.ndarray) -> Counts:
    """Count the elements that are not finite."""
    return Counts(
        nan=int(np.count_nonzero(np.isnan(values))),
        posinf=int(np.count_nonzero(values == np.inf)),
        neginf=int(np.count_nonzero(values == -np.inf)),
    )


def is_accepted_start(counts: Counts, elements: int, is_buffer: bool) -> bool:
    """Return whether a tensor may start out, or be saved, with these values. The watch and the check of saves both ask.

    A buffer may hold either infinity, as a mask or a running minimum does. A weight may hold -Inf in some of its
    elements, to forbid a choice.
    """
    if counts.nan:
        return False
    if is_buffer:
        return True
    return not counts.posinf and counts.neginf < elements

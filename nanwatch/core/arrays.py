"""Tensors copied to the host. Ranges are computed here, so that a suspect device never judges itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Machine epsilon and largest finite value.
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
F16, BF16, F32, F64 = range(4)
KIND_NAMES = ("float16", "bfloat16", "float32", "float64")


class Counts(NamedTuple):
    """How many elements of a tensor are not finite."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    @property
    def only_neginf(self) -> bool:
        return not (self.nan or self.posinf)


@dataclass
class Array:
    """Values and Paddle's name for their type. NumPy has no bfloat16, so those are held as float32."""

    data: np.ndarray
    dtype: str

    @classmethod
    def empty(cls) -> Array:
        return cls(np.zeros(0, "float32"), "float32")

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    def bad(self) -> np.ndarray:
        return ~np.isfinite(self.data)

    def cleaned(self) -> Array:
        """A copy whose non-finite elements are harmless."""
        return self._harmless_where(self.bad())

    def levelled(self) -> Array:
        """A copy whose finite elements are harmless."""
        return self._harmless_where(~self.bad())

    def _harmless_where(self, chosen: np.ndarray) -> Array:
        """0.5 lies inside the domain of every common op."""
        return Array(np.where(chosen, self.data.dtype.type(0.5), self.data), self.dtype) if self.is_float else self

    def astype(self, dtype: str) -> Array:
        with np.errstate(all="ignore"):
            if dtype == "bfloat16":
                return Array(from_bfloat16(to_bfloat16(self.data)), dtype)
            return Array(self.data.astype(dtype, copy=False), dtype)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bfloat16, ties to even."""
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def count_bad(values: np.ndarray) -> Counts:
    return Counts(
        int(np.count_nonzero(np.isnan(values))),
        int(np.count_nonzero(values == np.inf)),
        int(np.count_nonzero(values == -np.inf)),
    )


def is_accepted_start(counts: Counts, elements: int, is_buffer: bool) -> bool:
    """Whether a tensor may start out, or be saved, with these values. The watch and the save guard both ask.

    A buffer may hold either infinity: a mask, a running minimum. A weight may hold -Inf in part, to forbid a choice.
    """
    if counts.nan:
        return False
    return is_buffer or (not counts.posinf and counts.neginf < elements)

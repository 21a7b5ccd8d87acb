"""Tensors copied to the host. Ranges are computed here, so that a suspect device never judges itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .fault import TensorSummary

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
_MAP_ROWS, _MAP_COLUMNS, _SAMPLES = 32, 64, 8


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


def count_bad(values: np.ndarray) -> tuple[int, int, int]:
    """How many elements are NaN, +Inf and -Inf."""
    return (
        int(np.count_nonzero(np.isnan(values))),
        int(np.count_nonzero(values == np.inf)),
        int(np.count_nonzero(values == -np.inf)),
    )


def summarise(array: Array, name: str = "") -> TensorSummary:
    summary = TensorSummary(list(array.data.shape), array.dtype, name=name)
    values = array.data
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    elif values.dtype.kind != "f":
        values = values.astype(np.float64)
    finite = np.isfinite(values)
    if not finite.all():
        summary.nan, summary.posinf, summary.neginf = count_bad(values)
        _locate(summary, array.bad())
        values = values[finite]
    if values.size:
        summary.min, summary.max = float(values.min()), float(values.max())
        summary.abs_min = float(np.abs(values).min())
    return summary


def _locate(summary: TensorSummary, bad: np.ndarray) -> None:
    summary.first_bad = [int(index) for index in np.unravel_index(int(bad.argmax()), bad.shape)] if bad.ndim else []
    if not bad.ndim:
        return
    grid = bad.reshape(len(bad), -1)
    summary.samples = np.flatnonzero(grid.any(axis=1))[:_SAMPLES].tolist()
    columns = [part.mean(axis=1) for part in np.array_split(grid, min(_MAP_COLUMNS, grid.shape[1]), axis=1)]
    rows = np.array_split(np.stack(columns, axis=1), min(_MAP_ROWS, len(grid)))
    summary.bad_map = [[float(f"{share:.2g}") for share in part.mean(axis=0)] for part in rows]

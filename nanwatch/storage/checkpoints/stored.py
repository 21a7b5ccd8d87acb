"""A tensor as it lies in a file. It is read a piece at a time, so a check takes little memory."""

from __future__ import annotations

import hashlib
import io
import math
import os
from typing import Callable, Iterator, NamedTuple

import numpy as np

from ...core.arrays import Array, from_bfloat16
from ...fault import TensorSummary, summarise

_PIECE = 1 << 20  # elements
_SAMPLES = 8


def _from_e5m2(bits: np.ndarray) -> np.ndarray:
    """It is the upper half of a float16."""
    return (bits.astype("u2") << 8).view("f2")


def _from_e4m3(bits: np.ndarray) -> np.ndarray:
    """It has no Inf, and is NaN only where all of its last seven bits are set."""
    exponent, fraction = (bits >> 3 & 15).astype("i4"), (bits & 7).astype("f4")
    size = np.ldexp(fraction + 8 * (exponent > 0), np.maximum(exponent, 1) - 10)
    return np.where(bits & 127 == 127, np.nan, np.where(bits >> 7, -size, size)).astype("f4")


# How NumPy reads each type's bytes, and how to make numbers of those where NumPy lacks the type.
TYPES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "float16": ("f2", np.asarray),
    "float32": ("f4", np.asarray),
    "float64": ("f8", np.asarray),
    "complex64": ("c8", np.asarray),
    "complex128": ("c16", np.asarray),
    "bfloat16": ("u2", from_bfloat16),
    "float8_e4m3fn": ("u1", _from_e4m3),
    "float8_e5m2": ("u1", _from_e5m2),
}


class BoundedFile(io.BufferedReader):
    """A length field that lies must not make us allocate what it claims."""

    @property
    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > 1 << 16 and size > self.size - self.tell():
            raise EOFError
        return super().read(size)

    def reader_from(self, start: int) -> Callable[[int, int], bytes]:
        def read(offset: int, size: int) -> bytes:
            self.seek(start + offset)
            return self.read(size)

        return read


class StoredTensor(NamedTuple):
    """One that may hold NaN. `dtype` is a key of TYPES, or else the file's name for a type that is not known."""

    name: str
    dtype: str
    shape: list[int]
    read: Callable[[int, int], bytes]  # so many bytes, from an offset
    paddle_name: str | None = None  # such as "linear_0.w_0", if the file has it
    byte_order: str = "<"
    is_fortran: bool = False

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(TYPES[self.dtype][0]).itemsize

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        code, decode = TYPES[self.dtype]
        raw, total = np.dtype(self.byte_order + code), math.prod(self.shape)
        for start in range(0, total, _PIECE):
            size = min(_PIECE, total - start) * raw.itemsize
            data = self.read(start * raw.itemsize, size)
            if len(data) != size:
                raise EOFError
            yield start, decode(np.frombuffer(data, raw))

    def non_finite_summary(self) -> TensorSummary | None:
        """None if it is finite."""
        if all(np.isfinite(values).all() for _, values in self._pieces()):
            return None
        whole = TensorSummary(self.shape, self.dtype, name=self.name)
        for start, values in self._pieces():
            part = summarise(Array(values, self.dtype))
            whole.nan, whole.posinf, whole.neginf = (
                whole.nan + part.nan,
                whole.posinf + part.posinf,
                whole.neginf + part.neginf,
            )
            for field, pick in (("min", min), ("max", max), ("abs_min", min)):
                known = [each for each in (getattr(whole, field), getattr(part, field)) if each is not None]
                setattr(whole, field, pick(known, default=None))
            if part.bad:
                self._locate(whole, start + np.flatnonzero(~np.isfinite(values)))
        return whole

    def positions_digest(self) -> bytes:
        """Return a digest of where its non-finite values are."""
        digest = hashlib.sha256()
        for _, values in self._pieces():
            digest.update(np.packbits(np.isfinite(values)).tobytes())
        return digest.digest()

    def _locate(self, summary: TensorSummary, places: np.ndarray) -> None:
        if not self.shape:
            summary.first_bad = []
            return
        if summary.first_bad is None:
            summary.first_bad = list(map(int, np.unravel_index(places[0], self.shape, "F" if self.is_fortran else "C")))
        rows = places % self.shape[0] if self.is_fortran else places // math.prod(self.shape[1:])
        rows.sort()  # np.unique would hash them, which takes a second for each million
        distinct = rows[np.append(True, rows[1:] != rows[:-1])]
        summary.samples = sorted({*summary.samples, *distinct[:_SAMPLES].tolist()})[:_SAMPLES]

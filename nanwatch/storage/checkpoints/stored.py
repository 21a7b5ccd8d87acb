"""Checks a tensor that is in a file. It is read a piece at a time, so a check takes little memory."""

from __future__ import annotations

import hashlib
import io
import math
import os
from typing import Callable, Iterator, NamedTuple

import numpy as np

from ...core.arrays import Array, from_bfloat16
from ...fault import TensorSummary, summarise

_PIECE_ELEMENTS = 1 << 20
_MAX_SAMPLES = 8
_MAX_UNCHECKED_READ_BYTES = 1 << 16


def _from_e5m2(bits: np.ndarray) -> np.ndarray:
    """Decode float8_e5m2, which is the upper half of a float16."""
    return (bits.astype("u2") << 8).view("f2")


def _from_e4m3(bits: np.ndarray) -> np.ndarray:
    """Decode float8_e4m3fn: a sign, four bits of exponent and three of fraction.

    It has no Inf, and is NaN only where all of its last seven bits are set.
    """
    exponent_bias = 7
    fraction_bits = 3
    is_negative = bits >= 0x80
    is_nan = (bits & 0x7F) == 0x7F
    exponent = ((bits >> fraction_bits) & 0b1111).astype("i4")
    fraction = (bits & 0b111).astype("f4")

    # A normal number has a leading 1 that is not stored. A subnormal one has the exponent of the smallest normal one.
    significand = np.where(exponent > 0, fraction + (1 << fraction_bits), fraction)
    magnitude = np.ldexp(significand, np.maximum(exponent, 1) - exponent_bias - fraction_bits)
    values = np.where(is_negative, -magnitude, magnitude)
    return np.where(is_nan, np.nan, values).astype("f4")


class StoredType(NamedTuple):
    """Says how NumPy reads the bytes of one of Paddle's types."""

    numpy_code: str
    decode: Callable[[np.ndarray], np.ndarray]  # makes numbers of the bits, where NumPy lacks the type


TYPES = {
    "float16": StoredType("f2", np.asarray),
    "float32": StoredType("f4", np.asarray),
    "float64": StoredType("f8", np.asarray),
    "complex64": StoredType("c8", np.asarray),
    "complex128": StoredType("c16", np.asarray),
    "bfloat16": StoredType("u2", from_bfloat16),
    "float8_e4m3fn": StoredType("u1", _from_e4m3),
    "float8_e5m2": StoredType("u1", _from_e5m2),
}


class BoundedFile(io.BufferedReader):
    """Refuses a large read past the end of the file, so that a damaged length is never allocated."""

    @property
    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_UNCHECKED_READ_BYTES and size > self.size - self.tell():
            raise EOFError
        return super().read(size)

    def reader_from(self, start: int) -> Callable[[int, int], bytes]:
        """Return the `read` function for a tensor whose data begins at this offset."""

        def read(offset: int, size: int) -> bytes:
            self.seek(start + offset)
            return self.read(size)

        return read


class StoredTensor(NamedTuple):
    """Describes a tensor in a file, of a type that may hold NaN."""

    name: str
    dtype: str  # a key of TYPES, or else the file's name for a type that is not known
    shape: list[int]
    read: Callable[[int, int], bytes]  # takes an offset into the tensor's data and a number of bytes
    paddle_name: str | None = None  # such as "linear_0.w_0", if the file has it
    byte_order: str = "<"
    is_fortran: bool = False

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(TYPES[self.dtype].numpy_code).itemsize

    def peak(self) -> float | None:
        """Return the largest magnitude among its values, or None if some are not finite."""
        peak = 0.0
        for _, values in self._pieces():
            if not np.isfinite(values).all():
                return None
            peak = max(peak, float(np.abs(values).max()))
        return peak

    def non_finite_summary(self) -> TensorSummary:
        """Return a summary of its values, of which some are not finite."""
        pieces = []
        first_bad = None
        samples: set[int] = set()
        for start, values in self._pieces():
            piece = summarise(Array(values, self.dtype))
            pieces.append(piece)
            if piece.bad:
                bad_offsets = start + np.flatnonzero(~np.isfinite(values))
                if first_bad is None:
                    first_bad = self._index_at(bad_offsets[0])
                samples.update(self._first_samples_at(bad_offsets))

        return TensorSummary(
            self.shape,
            self.dtype,
            min=min((piece.min for piece in pieces if piece.min is not None), default=None),
            max=max((piece.max for piece in pieces if piece.max is not None), default=None),
            abs_min=min((piece.abs_min for piece in pieces if piece.abs_min is not None), default=None),
            nan=sum(piece.nan for piece in pieces),
            posinf=sum(piece.posinf for piece in pieces),
            neginf=sum(piece.neginf for piece in pieces),
            first_bad=first_bad,
            name=self.name,
            samples=sorted(samples)[:_MAX_SAMPLES],
        )

    def positions_digest(self) -> bytes:
        """Return a digest of where its non-finite values are."""
        digest = hashlib.sha256()
        for _, values in self._pieces():
            digest.update(np.packbits(np.isfinite(values)).tobytes())
        return digest.digest()

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield its values in flat pieces, in the file's order, each with the offset of its first element."""
        stored_type = TYPES[self.dtype]
        raw_dtype = np.dtype(self.byte_order + stored_type.numpy_code)
        element_count = math.prod(self.shape)
        for start in range(0, element_count, _PIECE_ELEMENTS):
            size = min(_PIECE_ELEMENTS, element_count - start) * raw_dtype.itemsize
            data = self.read(start * raw_dtype.itemsize, size)
            if len(data) != size:
                raise EOFError
            yield start, stored_type.decode(np.frombuffer(data, raw_dtype))

    def _index_at(self, offset: int) -> list[int]:
        """Convert an element's offset in the file's order to its index along each axis."""
        if not self.shape:
            return []
        if self.is_fortran:
            index = np.unravel_index(offset, self.shape, order="F")
        else:
            index = np.unravel_index(offset, self.shape)
        return [int(position) for position in index]

    def _first_samples_at(self, offsets: np.ndarray) -> list[int]:
        """Return the first few positions along axis 0 at which these elements lie."""
        if not self.shape:
            return []
        if self.is_fortran:
            rows = offsets % self.shape[0]
        else:
            rows = offsets // math.prod(self.shape[1:])
        rows.sort()  # np.unique would hash them, which takes a second for each million
        differs_from_previous = np.append(True, rows[1:] != rows[:-1])
        return rows[differs_from_previous][:_MAX_SAMPLES].tolist()

"""Scans on the CPU: NumPy reads Paddle's memory in place."""

from __future__ import annotations

import ctypes
import struct
from math import isfinite
from operator import itemgetter
from typing import NamedTuple, Sequence

import numpy as np

from ..core.arrays import BF16, F16, F32, Counts, count_bad, from_bfloat16
from ..framework.tensors import Tensor, size_of
from .layout import Layout, TypedLayout, real_strides
from .readings import WIDTHS
from .scanner import CopyBack, Results, Scanner

# This is one view of the whole address space. Slicing it is several times cheaper than building a view for each tensor.
_BASE = 64  # the address of its first byte
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_BASE)).cast("B")

_INT32 = np.dtype("i4")
_UINT32 = np.dtype("u4")
_VIEW_DTYPES = (np.dtype("u2"), np.dtype("u2"), np.dtype("f4"), np.dtype("f8"))  # by kind; 16-bit floats as their bits

# These masks clear the sign bit.
_MAGNITUDE_16 = 0x7FFF
_MAGNITUDE_32 = 0x7FFFFFFF
_MAGNITUDE_32_ARRAY = np.array(_MAGNITUDE_32, _INT32)

# A NumPy call costs more than copying a small tensor, so small tensors are copied into a pack and scanned as one.
_SMALL_BYTES = 32 << 10
_PACK_BYTES = 192 << 10
_BLOCK_BYTES = 512 << 10  # a block of this size stays in the cache between the two passes over it

# argmax has the least overhead for each call, and an integer max is the fastest on a long block. Both need NumPy 1.23.
_IS_VECTORISED = np.lib.NumpyVersion(np.__version__) >= "1.23.0"
_LONG_BLOCK = 64 << 10  # elements
_highest = np.maximum.reduce


def _view(address: int, size: int, kind: int) -> np.ndarray:
    """Return a flat array over `size` bytes of memory, without a copy."""
    return np.frombuffer(_MEMORY, _VIEW_DTYPES[kind], size // WIDTHS[kind], address - _BASE)


def _strided_view(tensor: Tensor, kind: int) -> np.ndarray:
    """Return the elements of a tensor that is not contiguous as a flat array, in their order in memory."""
    width = WIDTHS[kind]
    shape, strides = real_strides(tensor, width)
    byte_strides = [stride * width for stride in strides]
    array = np.ndarray(shape, _VIEW_DTYPES[kind], _MEMORY, tensor.data_ptr() - _BASE, byte_strides)
    return array.ravel("K")


def _as_floats(view: np.ndarray, kind: int) -> np.ndarray:
    if kind == BF16:
        return from_bfloat16(view)
    if kind == F16:
        return view.view(np.float16)
    return view


def _block_peak(block: np.ndarray, kind: int) -> float:
    """Return the largest magnitude in the block. It is not finite if any element is not."""
    if kind <= BF16:
        largest = (block & _MAGNITUDE_16).max(keepdims=True)
        return float(_as_floats(largest, kind).item())
    if not _IS_VECTORISED:
        with np.errstate(invalid="ignore"):
            return max(float(block.max()), -float(block.min()))
    if kind != F32 or block.size <= _LONG_BLOCK:
        return max(block.item(block.argmax()), -block.item(block.argmin()))
    # As signed integers, the bits sort the positive values by size. As unsigned integers, they sort the negative ones.
    positive_bits = int(_highest(block.view(_INT32)))
    negative_bits = int(_highest(block.view(_UINT32))) & _MAGNITUDE_32
    bits = max(positive_bits, negative_bits)
    return struct.unpack("f", struct.pack("i", bits))[0]


def _measure_non_finite(values: np.ndarray) -> tuple[float, Counts]:
    """Return the largest finite magnitude and the bad counts. This is slow, so it is only for a non-finite array."""
    finite = values[np.isfinite(values)]
    return float(np.abs(finite).max(initial=0)), count_bad(values)


def _measure_blocks(view: np.ndarray, kind: int) -> tuple[float, Counts | None]:
    """Return the largest finite magnitude in a flat view, and its bad counts if it has any."""
    peak = 0.0
    totals = None
    block_elements = _BLOCK_BYTES // view.itemsize
    for start in range(0, view.size, block_elements):
        block = view[start : start + block_elements]
        block_peak = _block_peak(block, kind)
        if not isfinite(block_peak):
            block_peak, counts = _measure_non_finite(_as_floats(block, kind))
            totals = _add_counts(totals, counts)
        peak = max(peak, block_peak)
    return peak, totals


def _add_counts(totals: Counts | None, more: Counts) -> Counts:
    if totals is None:
        return more
    return Counts(totals.nan + more.nan, totals.posinf + more.posinf, totals.neginf + more.neginf)


class _Member(NamedTuple):
    """Describes one tensor of a layout."""

    position: int  # in the layout
    size: int  # in bytes
    kind: int


class _Pack:
    """Scans several small float32 tensors as one array."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members = [(member.position, member.size) for member in members]  # plain tuples unpack faster
        sizes = np.array([member.size for member in members])
        self._first_elements = (np.cumsum(sizes) - sizes) // WIDTHS[F32]

    def peaks(self, addresses: Sequence[int]) -> list[float]:
        """Return the largest magnitude in each member. It is not finite if the member is not."""
        pieces = []
        for position, size in self._members:
            start = addresses[position] - _BASE
            pieces.append(_MEMORY[start : start + size])
        bits = np.frombuffer(bytearray().join(pieces), _INT32)
        np.bitwise_and(bits, _MAGNITUDE_32_ARRAY, bits)
        largest = np.maximum.reduceat(bits, self._first_elements)
        return largest.view(_VIEW_DTYPES[F32]).tolist()


class _Plan:
    """Says how to read the tensors of a layout: small float32 ones in packs, and then the others one at a time."""

    def __init__(self, layout: TypedLayout) -> None:
        self.packed: list[_Member] = []
        self.alone: list[_Member] = []
        for position, (size, kind) in enumerate(zip(layout.sizes, layout.kinds)):
            member = _Member(position, size, kind)
            if kind == F32 and WIDTHS[F32] < size <= _SMALL_BYTES:  # a scalar goes alone, which keeps its sign
                self.packed.append(member)
            else:
                self.alone.append(member)
        self.packs = _split_into_packs(self.packed)
        reading_order = [member.position for member in self.packed + self.alone]
        self.to_layout_order = itemgetter(*np.argsort(reading_order).tolist())


def _split_into_packs(members: Sequence[_Member]) -> list[_Pack]:
    groups: list[list[_Member]] = []
    room = 0
    for member in members:
        if member.size > room:
            groups.append([])
            room = _PACK_BYTES
        groups[-1].append(member)
        room -= member.size
    return [_Pack(group) for group in groups]


class HostScanner(Scanner):
    """Scans tensors in the host's memory. It never waits, because the calling thread does the scan itself."""

    max_pending_elements = 256 << 10

    def _reset(self) -> None:
        super()._reset()
        # The compiled core's queue shares these three.
        self._peaks: list[float] = []
        self._scalars: list[float] = []
        self._bad: dict[int, Counts] = {}

    def _scan_alone(self, tensor: Tensor) -> None:
        self._add_zero_results(1)
        super()._scan_alone(tensor)

    def _add_zero_results(self, count: int) -> None:
        self._peaks += [0.0] * count
        self._scalars += [0.0] * count

    def _scan_layout(self, layout: TypedLayout, addresses: Sequence[int]) -> None:
        plan = layout.plan(_Plan)
        first_index = len(self._kinds)
        self._add_zero_results(len(addresses))

        peaks: list[float] = []
        for pack in plan.packs:
            peaks += pack.peaks(addresses)
        if not isfinite(sum(peaks)):
            for number, (position, size, kind) in enumerate(plan.packed):
                if not isfinite(peaks[number]):
                    peak, counts = _measure_non_finite(_view(addresses[position], size, kind))
                    peaks[number] = peak
                    self._bad[first_index + position] = counts

        for position, size, kind in plan.alone:
            view = _view(addresses[position], size, kind)
            peaks.append(self._measure(first_index + position, view, kind))
        self._peaks[first_index:] = plan.to_layout_order(peaks)

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        if tensor.is_contiguous():
            view = _view(tensor.data_ptr(), size_of(tensor), kind)
        else:
            view = _strided_view(tensor, kind)
        index = len(self._kinds)
        self._peaks[index] = self._measure(index, view, kind)

    def _measure(self, index: int, view: np.ndarray, kind: int) -> float:
        """Return the peak of one tensor, and store its bad counts. Store its value too, if it has one element."""
        if view.size == 1:
            value = _as_floats(view, kind).item()
            self._scalars[index] = value
            if isfinite(value):
                return abs(value)
        peak, counts = _measure_blocks(view, kind)
        if counts:
            self._bad[index] = counts
        return peak

    def _collect(self) -> Results:
        return self._peaks, self._scalars, self._bad

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> CopyBack:
        addresses = map(Tensor.data_ptr, tensors)
        pieces = [_MEMORY[start - _BASE : start - _BASE + size] for start, size in zip(addresses, layout.sizes)]
        saved = b"".join(pieces)

        def copy_back(address: int, offset: int, size: int) -> None:
            start = address - _BASE
            _MEMORY[start : start + size] = saved[offset : offset + size]

        return copy_back

"""The CPU scan: NumPy reads Paddle's memory where it lies."""

from __future__ import annotations

import ctypes
import struct
from math import isfinite
from operator import add, itemgetter
from typing import Callable, NamedTuple, Sequence

import numpy as np

from ..core.arrays import BF16, F16, F32, Counts, count_bad, from_bfloat16
from ..framework.tensors import Tensor, size_of
from .layout import Layout, real_strides
from .readings import WIDTHS
from .scanner import Scanner

# One view of the whole address space: slicing it is several times cheaper than building a view for each tensor.
_BASE = 64
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_BASE)).cast("B")

_INT32, _UINT32, _MAGNITUDE = np.dtype("i4"), np.dtype("u4"), np.array(0x7FFFFFFF, "i4")
_VIEWS = (np.dtype("u2"), np.dtype("u2"), np.dtype("f4"), np.dtype("f8"))
# A NumPy call costs more than copying a small tensor, so those are pooled and scanned as one.
_SMALL_BYTES, _POOL_BYTES = 32 << 10, 192 << 10
_BLOCK_BYTES = 512 << 10  # a block stays in cache between the two passes over it

# argmax has the least overhead per call and an integer max the most speed, but only from NumPy 1.23.
_IS_VECTORISED = np.lib.NumpyVersion(np.__version__) >= "1.23.0"
_LONG_BLOCK = 64 << 10
_highest = np.maximum.reduce


def _as_floats(view: np.ndarray, kind: int) -> np.ndarray:
    if kind == BF16:
        return from_bfloat16(view)
    return view.view(np.float16) if kind == F16 else view


def _block_peak(block: np.ndarray, kind: int) -> float:
    """The largest magnitude; not finite if any element is not."""
    if kind <= BF16:
        return float(_as_floats((block & 0x7FFF).max(keepdims=True), kind).item())
    if not _IS_VECTORISED:
        with np.errstate(invalid="ignore"):
            return max(float(block.max()), -float(block.min()))
    if kind != F32 or block.size <= _LONG_BLOCK:
        return max(block.item(block.argmax()), -block.item(block.argmin()))
    # As signed integers the bits rank positive values by size, and as unsigned ones negative values.
    bits = max(int(_highest(block.view(_INT32))), int(_highest(block.view(_UINT32))) & 0x7FFFFFFF)
    return struct.unpack("f", struct.pack("i", bits))[0]


def _exact(values: np.ndarray) -> tuple[float, Counts]:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)), count_bad(values)


def measure(view: np.ndarray, kind: int) -> tuple[float, Counts | None]:
    """The largest finite magnitude of a flat view, and its bad counts if it has any."""
    peak, totals = 0.0, None
    step = _BLOCK_BYTES // view.itemsize
    for start in range(0, view.size, step):
        block = view[start : start + step]
        size = _block_peak(block, kind)
        if not isfinite(size):
            size, counts = _exact(_as_floats(block, kind))
            totals = Counts(*map(add, totals or Counts(), counts))
        peak = max(peak, size)
    return peak, totals


class _Pool(NamedTuple):
    starts: np.ndarray
    members: list[tuple[int, int]]  # position in the list, and bytes

    def gather(self, addresses: Sequence[int]) -> np.ndarray:
        pieces = [_MEMORY[(start := addresses[index] - _BASE) : start + size] for index, size in self.members]
        return np.frombuffer(bytearray().join(pieces), _VIEWS[F32])

    def peaks(self, addresses: Sequence[int]) -> list[float]:
        """Not finite for a member that is not."""
        bits = self.gather(addresses).view(_INT32)
        return np.maximum.reduceat(np.bitwise_and(bits, _MAGNITUDE, bits), self.starts).view(_VIEWS[F32]).tolist()


class _Plan:
    """How to read tensors of some layout: small float32 ones in pools, the others alone."""

    def __init__(self, layout: Layout) -> None:
        self.alone: list[tuple[int, int, int]] = []
        groups: list[list[tuple[int, int]]] = []
        room = 0
        for index, (size, kind) in enumerate(zip(layout.sizes, layout.kinds)):
            if kind != F32 or not 4 < size <= _SMALL_BYTES:
                self.alone.append((index, size, kind))
                continue
            if size > room:
                groups.append([])
                room = _POOL_BYTES
            groups[-1].append((index, size))
            room -= size
        self.pools = []
        for members in groups:
            sizes = np.array(members)[:, 1]
            self.pools.append(_Pool((np.cumsum(sizes) - sizes) // 4, members))
        self.pooled = [member for members in groups for member in members]
        order = [index for index, *_ in (*self.pooled, *self.alone)]
        self.in_order = itemgetter(*np.argsort(order).tolist())

    @classmethod
    def of(cls, layout: Layout) -> _Plan:
        if "host" not in layout.plans:
            layout.plans["host"] = cls(layout)
        return layout.plans["host"]


def _view(address: int, size: int, kind: int) -> np.ndarray:
    return np.frombuffer(_MEMORY, _VIEWS[kind], size // WIDTHS[kind], address - _BASE)


class HostScanner(Scanner):
    """Never waits: a scan is done when it is queued."""

    hold_elements = 256 << 10

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._peaks: list[float] = []
        self._scalars: list[float] = []
        self._bad: dict[int, Counts] = {}

    def _scan_alone(self, tensor: Tensor) -> None:
        self._add_slots(1)
        super()._scan_alone(tensor)

    def _add_slots(self, count: int) -> None:
        self._peaks += [0.0] * count
        self._scalars += [0.0] * count

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        plan, first = _Plan.of(layout), len(self._kinds)
        self._add_slots(len(addresses))
        peaks: list[float] = []
        for pool in plan.pools:
            peaks += pool.peaks(addresses)
        if not isfinite(sum(peaks)):
            for position, (index, size) in enumerate(plan.pooled):
                if not isfinite(peaks[position]):
                    peaks[position], self._bad[first + index] = _exact(_view(addresses[index], size, F32))
        for index, size, kind in plan.alone:
            peaks.append(self._measure(first + index, _view(addresses[index], size, kind), kind))
        self._peaks[first:] = plan.in_order(peaks)

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        if tensor.is_contiguous():
            view = _view(tensor.data_ptr(), size_of(tensor), kind)
        else:
            shape, strides = real_strides(tensor, WIDTHS[kind])
            steps = [stride * WIDTHS[kind] for stride in strides]
            view = np.ndarray(shape, _VIEWS[kind], _MEMORY, tensor.data_ptr() - _BASE, steps).ravel("K")
        slot = len(self._kinds)
        self._peaks[slot] = self._measure(slot, view, kind)

    def _measure(self, slot: int, view: np.ndarray, kind: int) -> float:
        if view.size == 1:
            value = self._scalars[slot] = _as_floats(view, kind).item()
            if isfinite(value):
                return abs(value)
        peak, counts = measure(view, kind)
        if counts:
            self._bad[slot] = counts
        return peak

    def _collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        return self._peaks, self._scalars, self._bad

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> Callable[[int, int, int], None]:
        addresses = map(Tensor.data_ptr, tensors)
        saved = b"".join(
            [_MEMORY[start - _BASE : start - _BASE + size] for start, size in zip(addresses, layout.sizes)]
        )

        def copy_back(address: int, offset: int, size: int) -> None:
            _MEMORY[address - _BASE : address - _BASE + size] = saved[offset : offset + size]

        return copy_back

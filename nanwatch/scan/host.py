"""The CPU scan: NumPy reads Paddle's memory where it lies."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from math import isfinite
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..arrays import count_bad, from_bfloat16
from .layout import Layout, layout_of, real_strides
from .readings import BF16, F16, F32, WIDTHS, Counts
from .sheet import Sheet

# One view of the whole address space: slicing it is several times cheaper than building a view for each tensor.
_BASE = 64
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_BASE)).cast("B")

_INFINITY = 0x7F800000
_VIEWS = (np.dtype("u2"), np.dtype("u2"), np.dtype("f4"), np.dtype("f8"))
# A NumPy call costs more than copying a small tensor, so those are pooled and scanned as one.
_SMALL_BYTES, _POOL_BYTES = 32 << 10, 192 << 10
_BLOCK_BYTES = 256 << 10  # a block stays in cache between the two passes over it

# argmax has the least overhead per call, but it is vectorised only from NumPy 1.23.
_FAST_ARGMAX = np.lib.NumpyVersion(np.__version__) >= "1.23.0"


def _as_floats(view: np.ndarray, kind: int) -> np.ndarray:
    return view.view(np.float16) if kind == F16 else from_bfloat16(view) if kind == BF16 else view


def _block_peak(block: np.ndarray, kind: int) -> float:
    """The largest magnitude; not finite if any element is not."""
    if kind <= BF16:
        return float(_as_floats((block & 0x7FFF).max(keepdims=True), kind).item())
    if _FAST_ARGMAX:
        return max(block.item(block.argmax()), -block.item(block.argmin()))
    with np.errstate(invalid="ignore"):
        return max(float(block.max()), -float(block.min()))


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
            totals = counts if totals is None else (totals[0] + counts[0], totals[1] + counts[1], totals[2] + counts[2])
        peak = max(peak, size)
    return peak, totals


class _Pool(NamedTuple):
    slots: np.ndarray
    starts: np.ndarray
    members: list[tuple[int, int]]  # position in the list, and bytes

    def gather(self, addresses: Sequence[int]) -> np.ndarray:
        pieces = [_MEMORY[(start := addresses[index] - _BASE) : start + size] for index, size in self.members]
        return np.frombuffer(b"".join(pieces), np.float32)


class _Plan:
    """How to read tensors of some layout: small float32 ones in pools, the others alone."""

    def __init__(self, layout: Layout) -> None:
        self.alone: list[tuple[int, int, int]] = []
        groups: list[list[tuple[int, int]]] = []
        room = 0
        for index, (size, kind) in enumerate(zip(layout.sizes, layout.kinds)):
            if kind != F32 or size > _SMALL_BYTES:
                self.alone.append((index, size, kind))
                continue
            if size > room:
                groups.append([])
                room = _POOL_BYTES
            groups[-1].append((index, size))
            room -= size
        self.pools = []
        for members in groups:
            slots, sizes = np.array(members).T
            self.pools.append(_Pool(slots, (np.cumsum(sizes) - sizes) // 4, members))

    @classmethod
    def of(cls, layout: Layout) -> _Plan:
        if "host" not in layout.plans:
            layout.plans["host"] = cls(layout)
        return layout.plans["host"]


def _view(address: int, size: int, kind: int) -> np.ndarray:
    return np.frombuffer(_MEMORY, _VIEWS[kind], size // WIDTHS[kind], address - _BASE)


class HostSheet(Sheet):
    hold_elements = 256 << 10

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet]) -> None:
        super().__init__(place, make_sheet)
        self._results: list[tuple[Any, Any, Any]] = []  # slots, peaks, scalars
        self._bad: dict[int, Counts] = {}

    def surely_finite(self, tensors: Sequence[Any]) -> bool:
        """A sum of squares takes one pass. It can overflow on finite values, which only makes the answer unsure."""
        found = layout_of(tensors, self.place, floats=True)
        if found is None or not found[0].all_float or min(found[0].kinds) < F32:
            return False
        plan, addresses = _Plan.of(found[0]), found[1]
        views = [_view(addresses[index], size, kind) for index, size, kind in plan.alone]
        pools = (pool.gather(addresses) for pool in plan.pools)
        return all(isfinite(np.vdot(view, view)) for view in itertools.chain(pools, views))

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        plan, first = _Plan.of(layout), len(self._kinds)
        for index, size, kind in plan.alone:
            self._measure(first + index, _view(addresses[index], size, kind), kind)
        for pool in plan.pools:
            values = pool.gather(addresses)
            bits = np.maximum.reduceat(values.view(np.int32) & 0x7FFFFFFF, pool.starts)
            peaks = bits.view(np.float32)
            for place in np.flatnonzero(bits >= _INFINITY).tolist() if bits.item(bits.argmax()) >= _INFINITY else ():
                index, size = pool.members[place]
                peaks[place], self._bad[first + index] = _exact(_view(addresses[index], size, F32))
            self._results.append((pool.slots + first, peaks, values[pool.starts]))

    def _scan_one(self, tensor: Any, size: int, kind: int) -> int:
        if tensor.is_contiguous():
            view = _view(tensor.data_ptr(), size, kind)
        else:
            shape, strides = real_strides(tensor, WIDTHS[kind])
            steps = [stride * WIDTHS[kind] for stride in strides]
            view = np.ndarray(shape, _VIEWS[kind], _MEMORY, tensor.data_ptr() - _BASE, steps).ravel("K")
        self._measure(len(self._kinds), view, kind)
        return kind

    def _measure(self, slot: int, view: np.ndarray, kind: int) -> None:
        peak, counts = measure(view, kind)
        if counts:
            self._bad[slot] = counts
        self._results.append((slot, peak, _as_floats(view, kind).item() if view.size == 1 else 0.0))

    def _collect(self) -> tuple[np.ndarray, np.ndarray, dict]:
        results, bad, self._results, self._bad = self._results, self._bad, [], {}
        peaks, scalars = np.zeros(len(self._kinds)), np.zeros(len(self._kinds))
        with np.errstate(invalid="ignore") if bad else contextlib.nullcontext():  # widening a signalling NaN
            for slots, their_peaks, their_scalars in results:
                peaks[slots], scalars[slots] = their_peaks, their_scalars
        return peaks, scalars, bad

    def _copy_out(self, layout: Layout, addresses: Sequence[int]) -> Callable[[int, int, int], None]:
        saved = b"".join(
            [_MEMORY[start - _BASE : start - _BASE + size] for start, size in zip(addresses, layout.sizes)]
        )

        def copy_back(address: int, offset: int, size: int) -> None:
            _MEMORY[address - _BASE : address - _BASE + size] = saved[offset : offset + size]

        return copy_back

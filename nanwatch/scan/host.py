"""The CPU scan: NumPy reads Paddle's memory where it lies."""

from __future__ import annotations

import ctypes
from math import isfinite, prod
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ..arrays import count_bad, from_bfloat16
from ..framework.tensors import has_memory, only_cpu_exists, place_key
from .readings import BF16, F16, F32, WIDTHS, Counts
from .sheet import Sheet, kind_of, real_layout

# One view of the whole address space: slicing it is several times cheaper than building a view for each tensor.
_BASE = 64
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_BASE)).cast("B")

_VIEWS = (np.dtype("u2"), np.dtype("u2"), np.dtype("f4"), np.dtype("f8"))
_SMALL_BYTES = 8 << 10  # below this a NumPy call costs more than a copy, so such tensors are pooled and scanned as one
_POOL_BYTES = 256 << 10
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


class HostSheet(Sheet):
    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet]) -> None:
        super().__init__(place, make_sheet)
        self._all_here = only_cpu_exists()
        self._reset()

    def _reset(self) -> None:
        self._pool = bytearray()
        self._pooled_slots: list[int] = []
        self._pooled_starts: list[int] = []
        self._results: list[tuple[Any, Any, Any]] = []  # slots, peaks, scalars
        self._measured: dict[int, float] = {}
        self._bad: dict[int, Counts] = {}

    def add(self, tensor: Any) -> None:
        if not (tensor.is_dense() and has_memory(tensor)):
            return self._divert(tensor)
        kind = F32 if tensor.element_size() == 4 and not tensor.stop_gradient else kind_of(tensor)
        if kind == F32 and tensor.element_size() == 4:
            return self.add_floats((tensor,))
        return self._add_any(tensor, kind)

    def add_floats(self, tensors: Iterable[Any]) -> None:
        kinds, pool, all_here = self.kinds, self._pool, self._all_here
        for tensor in tensors:
            address = tensor.data_ptr() if tensor.is_dense() and has_memory(tensor) else 0
            if not address:
                self._divert(tensor)
                continue
            size = prod(tensor.shape) * 4
            if not (size and tensor.element_size() == 4 and tensor.is_contiguous()) or not (
                all_here or place_key(tensor) == self.place
            ):
                self._add_any(tensor, kind_of(tensor))
                continue
            address -= _BASE
            if size <= _SMALL_BYTES:
                self._pooled_slots.append(len(kinds))
                self._pooled_starts.append(len(pool) >> 2)
                pool += _MEMORY[address : address + size]
                if len(pool) > _POOL_BYTES:
                    self._drain_pool()
            else:
                self._measure(np.frombuffer(_MEMORY, _VIEWS[F32], size >> 2, address), F32)
            kinds.append(F32)

    def _add_any(self, tensor: Any, kind: int | None) -> None:
        if kind is None or 0 in tensor.shape or place_key(tensor) != self.place:
            return self._divert(tensor)
        width, address = WIDTHS[kind], tensor.data_ptr() - _BASE
        if tensor.is_contiguous():
            view = np.frombuffer(_MEMORY, _VIEWS[kind], prod(tensor.shape) * tensor.element_size() // width, address)
        else:
            shape, strides = real_layout(tensor, width)
            view = np.ndarray(shape, _VIEWS[kind], _MEMORY, address, [stride * width for stride in strides]).ravel("K")
        slot = len(self.kinds)
        self._measure(view, kind)
        if view.size == 1:
            self._results.append((slot, self._measured.pop(slot), _as_floats(view, kind).item()))
        return self.kinds.append(kind)

    def _measure(self, view: np.ndarray, kind: int) -> None:
        slot = len(self.kinds)
        peak = _block_peak(view, kind) if view.nbytes <= _BLOCK_BYTES else np.nan
        if not isfinite(peak):
            peak, counts = measure(view, kind)
            if counts:
                self._bad[slot] = counts
        self._measured[slot] = peak

    def _drain_pool(self) -> None:
        values = np.frombuffer(bytes(self._pool), np.float32)
        slots, starts = self._pooled_slots, np.array(self._pooled_starts)
        del self._pool[:]
        self._pooled_slots, self._pooled_starts = [], []
        bits = np.maximum.reduceat(values.view(np.int32) & 0x7FFFFFFF, starts)
        peaks = bits.view(np.float32)
        for index in np.flatnonzero(bits >= 0x7F800000).tolist():
            end = starts[index + 1] if index + 1 < len(starts) else None
            peaks[index], self._bad[slots[index]] = _exact(values[starts[index] : end])
        self._results.append((np.array(slots), peaks, values[starts]))

    def _collect(self) -> tuple[np.ndarray, np.ndarray, dict]:
        if self._pooled_slots:
            self._drain_pool()
        peaks, scalars, bad = np.zeros(len(self.kinds)), np.zeros(len(self.kinds)), self._bad
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            for slots, their_peaks, their_scalars in self._results:
                peaks[slots], scalars[slots] = their_peaks, their_scalars
        if self._measured:
            peaks[list(self._measured)] = list(self._measured.values())
        self._reset()
        return peaks, scalars, bad

    def save(self, tensors: Sequence[Any]) -> Callable[[], None]:
        if not all(
            tensor.is_contiguous() and (self._all_here or place_key(tensor) == self.place) for tensor in tensors
        ):
            return super().save(tensors)
        copies = [bytes(_bytes_of(tensor)) for tensor in tensors]

        def restore() -> None:
            for tensor, saved in zip(tensors, copies):
                if has_memory(tensor) and place_key(tensor) == self.place and len(_bytes_of(tensor)) == len(saved):
                    _bytes_of(tensor)[:] = saved

        return restore


def _bytes_of(tensor: Any) -> memoryview:
    start = tensor.data_ptr() - _BASE
    return _MEMORY[start : start + prod(tensor.shape) * tensor.element_size()]

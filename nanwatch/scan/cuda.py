"""Scans on CUDA: hands Paddle's GPU tensors to the launcher, on Paddle's current stream."""

from __future__ import annotations

import functools
from math import prod
from typing import Callable, NamedTuple, Sequence

import numpy as np

from ..framework import gpu
from ..framework.tensors import Tensor, size_of
from .backup import back_up_if_bad
from .launcher import Launcher, pack_copies, pack_scans
from .layout import Layout, TypedLayout, kind_of, layout_to_copy, real_strides
from .readings import NOT_MEASURED, WIDTHS
from .scanner import CopyBack, Restore, Results, Scanner

_scanners: list[CudaScanner] = []  # none is ever freed, since freeing device memory would wait for the device


def _leave_stream() -> None:
    for scanner in _scanners:
        scanner.leave_stream()


gpu.stream_listeners.append(_leave_stream)


class _DeferredScan(NamedTuple):
    """Describes a scan that may turn out to be needed only if the next tensor is non-finite."""

    result_index: int
    tensor: Tensor
    kind: int


def _scan_table(layout: TypedLayout) -> np.ndarray:
    return pack_scans(layout.sizes, layout.kinds)


def _copy_table(layout: Layout) -> np.ndarray:
    return pack_copies(layout.sizes)


class CudaScanner(Scanner):
    """Scans tensors on one GPU. Each scanner has its own launcher, and so its own results on the device."""

    # To share a launch saves the host's time, but keeps the outputs alive, and lets them fall out of the L2 cache.
    max_pending_elements = 8 << 20

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner], device: int) -> None:
        self._device = device
        self._launcher = Launcher(device, functools.partial(gpu.current_stream, device), gpu.sees_stream_changes)
        self._deferred_scan: _DeferredScan | None = None
        self._is_covered = False  # whether the next tensor covers the deferred one
        super().__init__(place, make_scanner)
        _scanners.append(self)

    def add(self, tensor: Tensor) -> None:
        kind = self._kind_if_large(tensor)
        if kind is None:
            super().add(tensor)
            return
        if self._pending:
            self.flush()
        self._launcher.scan(len(self._kinds), tensor.data_ptr(), prod(tensor.shape), kind)
        self._kinds.append(kind)
        if self._deferred_scan is not None:
            self._launch_deferred(is_covered=self._is_covered)

    def add_deferred(self, tensor: Tensor) -> None:
        """Launch this scan after the next tensor's. If that tensor covers this one and is finite, the GPU skips it."""
        kind = None
        if self._deferred_scan is None:
            kind = self._kind_if_large(tensor)
        if kind is None:
            self.add(tensor)
            return
        if self._pending:
            self.flush()
        self._deferred_scan = _DeferredScan(len(self._kinds), tensor, kind)
        self._is_covered = False
        self._kinds.append(NOT_MEASURED)

    @property
    def deferred(self) -> Tensor | None:
        if self._deferred_scan is None:
            return None
        return self._deferred_scan.tensor

    def cover_deferred(self) -> None:
        self._is_covered = True

    def _kind_if_large(self, tensor: Tensor) -> int | None:
        """Return the kind of a large, contiguous, real tensor on this device, and None for any other tensor."""
        if prod(tensor.shape) <= self.max_pending_elements:
            return None
        if not self._is_here(tensor) or not tensor.is_contiguous():
            return None
        kind = kind_of(tensor)
        if kind is None or WIDTHS[kind] != tensor.element_size():
            return None
        return kind

    def _launch_deferred(self, is_covered: bool) -> None:
        """Launch the deferred scan. The tensor's address is asked for only now, since Paddle may have moved it."""
        assert self._deferred_scan is not None
        index, tensor, kind = self._deferred_scan
        self._deferred_scan = None
        if not self._is_here(tensor):  # the program has freed it
            return
        self._launcher.add(index, tensor.data_ptr(), prod(tensor.shape), kind, is_covered)
        self._launcher.flush()
        if not is_covered:
            self._kinds[index] = kind

    def flush(self) -> None:
        if self._deferred_scan is not None:  # no tensor came after it that could cover it
            self._launch_deferred(is_covered=False)
        super().flush()
        self._launcher.flush()

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        index = len(self._kinds)
        address = tensor.data_ptr()
        if tensor.is_contiguous():
            self._launcher.scan(index, address, size_of(tensor) // WIDTHS[kind], kind)
        else:
            shape, strides = real_strides(tensor, WIDTHS[kind])
            self._launcher.scan_strided(index, address, shape, strides, kind)

    def _scan_layout(self, layout: TypedLayout, addresses: Sequence[int]) -> None:
        self._launcher.scan_table(layout.plan(_scan_table), addresses, len(self._kinds))

    def _request(self, flag_from: int) -> None:
        self._launcher.request(len(self._kinds), flag_from)

    def ready(self) -> bool:
        return self._launcher.ready()

    def flag(self) -> Tensor | None:
        if self._others:
            return None
        flag = gpu.allocate(1, self._device, "int64")
        self._launcher.copy_flag(flag.data_ptr())
        return flag

    def _collect(self) -> Results:
        return self._launcher.collect()

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> CopyBack:
        table = layout.plan(_copy_table)
        buffer = gpu.allocate(sum(layout.sizes), self._device)
        addresses = list(map(Tensor.data_ptr, tensors))  # only now, since the allocation may have moved the tensors
        self._launcher.gather(table, addresses, buffer.data_ptr())

        def copy_back(address: int, offset: int, size: int) -> None:
            self._launcher.copy(address, buffer.data_ptr() + offset, size)

        return copy_back

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scanner) -> Restore | None:
        if not isinstance(earlier, CudaScanner) or earlier.place != self.place:
            return None
        layout = layout_to_copy(tensors, self.place)
        if layout is None or self._others or earlier._others:
            return None
        return back_up_if_bad([self._launcher, earlier._launcher], self._device, tensors, layout)

    def _discard(self) -> None:
        self._pending.clear()
        if self._kinds and not self._is_requested:
            self.request()  # this clears the results on the device for the next user
        super()._discard()

    def leave_stream(self) -> None:
        """Tell the launcher that Paddle's current stream is about to change."""
        is_in_use = self._pool is not None
        self._launcher.leave_stream(has_scans=is_in_use and not gpu.is_capturing())

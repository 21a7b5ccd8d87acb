"""The CUDA scan: hands Paddle's GPU tensors to the launcher, on Paddle's current stream."""

from __future__ import annotations

import functools
from collections import defaultdict
from ctypes import c_size_t, c_uint64, c_void_p
from math import prod
from typing import Any, Callable, Sequence

import numpy as np

from ..framework.streams import current_cuda_stream
from ..framework.tensors import allocate_bytes
from . import driver
from .launcher import Launcher, pack_copies, pack_scans
from .layout import Layout, real_strides
from .readings import NOT_MEASURED, WIDTHS
from .sheet import Sheet

_idle: dict[int, list[Launcher]] = defaultdict(list)  # freeing device memory would wait for the device


class CudaSheet(Sheet):
    hold_elements = 1 << 20  # a large output is thus scanned at once, while much of it is still in L2

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet], index: int) -> None:
        super().__init__(place, make_sheet)
        self._index = index
        idle = _idle[index]
        self._launcher = idle.pop() if idle else Launcher(index, functools.partial(current_cuda_stream, index))
        self._behind: Any = None  # the last held tensor, if it need be read only when the next one is non-finite
        self._guarded: tuple[int, int, int, int] | None = None
        self._queued: Any = None  # such a tensor, kept alive until its scan rides on the next launch

    def add_behind(self, tensor: Any) -> None:
        """Its scan is launched after the next tensor's, and the device skips it if that one was finite."""
        if self._behind is None and prod(tensor.shape) > self.hold_elements:
            self._behind = tensor
            self._held.append(tensor)
        else:
            self.add(tensor)

    def _scan(self, tensors: Sequence[Any], floats: bool = False) -> None:
        if tensors[-1] is self._behind:  # nothing came after it
            self._behind = None
        super()._scan(tensors, floats)
        self._launcher.flush()
        self._queued, self._behind = self._behind, None
        if self._guarded:
            self._launcher.add(*self._guarded, guarded=True)
            self._guarded = None

    def _scan_one(self, tensor: Any, size: int, kind: int) -> int:
        slot, address = len(self._kinds), tensor.data_ptr()
        if not tensor.is_contiguous():
            self._launcher.scan_strided(slot, address, *real_strides(tensor, WIDTHS[kind]), kind)
        elif tensor is self._behind:
            self._guarded = (slot, address, size // WIDTHS[kind], kind)
            return NOT_MEASURED
        else:
            self._launcher.add(slot, address, size // WIDTHS[kind], kind)
        return kind

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        if "scan" not in layout.plans:
            layout.plans["scan"] = pack_scans(layout.sizes, layout.kinds)
        self._launcher.scan_table(layout.plans["scan"], addresses, len(self._kinds))

    def request(self) -> None:
        super().request()
        self._launcher.request(len(self._kinds))
        self._queued = None

    def ready(self) -> bool:
        return self._launcher.ready()

    def _collect(self) -> tuple[np.ndarray, np.ndarray, dict]:
        return self._launcher.collect()

    def _copy_out(self, layout: Layout, addresses: Sequence[int]) -> Callable[[int, int, int], None]:
        if "copy" not in layout.plans:
            layout.plans["copy"] = pack_copies(layout.sizes)
        index, buffer = self._index, allocate_bytes(sum(layout.sizes), self._index)
        self._launcher.gather(layout.plans["copy"], addresses, buffer.data_ptr())

        def copy_back(address: int, offset: int, size: int) -> None:
            source, stream = c_uint64(buffer.data_ptr() + offset), c_void_p(current_cuda_stream(index))
            with driver.context(index):
                driver.call("cuMemcpyDtoDAsync_v2", c_uint64(address), source, c_size_t(size), stream)

        return copy_back

    def close(self) -> None:
        self._held = []
        if self._kinds and not self._requested:
            self.request()  # clears the slots for the next user
        _idle[self._index].append(self._launcher)
        del self._launcher

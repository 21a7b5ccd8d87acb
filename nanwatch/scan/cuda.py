"""The CUDA scan: hands Paddle's GPU tensors to the launcher, on Paddle's current stream."""

from __future__ import annotations

import functools
from collections import defaultdict
from ctypes import c_size_t, c_uint64, c_void_p
from math import prod
from typing import Any, Callable, Sequence

from ..framework.streams import current_cuda_stream
from ..framework.tensors import allocate_bytes, place_key
from . import driver
from .launcher import Launcher, pack_copies, pack_scans
from .layout import Layout, kind_of, real_strides
from .readings import F32, NOT_MEASURED, WIDTHS
from .sheet import Sheet

_idle: dict[int, list[Launcher]] = defaultdict(list)  # freeing device memory would wait for the device


class CudaSheet(Sheet):
    hold_elements = 1 << 20  # a large output is thus scanned at once, while much of it is still in L2

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet], index: int) -> None:
        super().__init__(place, make_sheet)
        self._index = index
        idle = _idle[index]
        self._launcher = idle.pop() if idle else Launcher(index, functools.partial(current_cuda_stream, index))
        self._behind: tuple[int, int, int, int] | None = None  # slot, address, elements and kind of a scan put off
        self._waiting: Any = None  # its tensor
        self._queued: Any = None  # such a tensor, kept alive until its scan rides on the next launch

    def add(self, tensor: Any) -> None:
        elements = prod(tensor.shape)
        if elements <= self.hold_elements or not self._add_large(tensor, elements, False):
            self._held.append(tensor)
            self._held_elements += elements
            if self._held_elements > self.hold_elements:
                self.flush()

    def add_behind(self, tensor: Any) -> None:
        """Its scan is launched after the next tensor's, and the device skips it if that one was finite."""
        elements = prod(tensor.shape)
        if elements <= self.hold_elements or self._behind or not self._add_large(tensor, elements, True):
            self.add(tensor)

    def _add_large(self, tensor: Any, elements: int, put_off: bool) -> bool:
        """The short way to a launch, for a dense, real tensor on this device. False for any other."""
        address = tensor.data_ptr()
        if not (address and tensor.is_contiguous() and place_key(tensor) == self.place):
            return False
        width = tensor.element_size()
        kind = F32 if width == 4 and not tensor.stop_gradient else kind_of(tensor)
        if kind is None or WIDTHS[kind] != width:
            return False
        if self._held:
            self.flush()
        kinds = self._kinds
        if put_off:
            self._behind, self._waiting = (len(kinds), address, elements, kind), tensor
            kinds.append(NOT_MEASURED)
            return True
        self._launcher.scan(len(kinds), address, elements, kind)
        kinds.append(kind)
        self._queued = self._waiting
        if self._behind:
            self._launcher.add(*self._behind, guarded=True)
            self._behind = self._waiting = None
        return True

    def flush(self) -> None:
        if self._behind:  # nothing came after it that could stand guard
            self._launcher.add(*self._behind)
            self._launcher.flush()
            self._kinds[self._behind[0]] = self._behind[3]
            self._behind = self._waiting = None
        super().flush()

    def _scan(self, tensors: Sequence[Any], floats: bool = False) -> None:
        super()._scan(tensors, floats)
        self._launcher.flush()

    def _scan_one(self, tensor: Any, size: int, kind: int) -> int:
        slot, address = len(self._kinds), tensor.data_ptr()
        if tensor.is_contiguous():
            self._launcher.add(slot, address, size // WIDTHS[kind], kind)
        else:
            self._launcher.scan_strided(slot, address, *real_strides(tensor, WIDTHS[kind]), kind)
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

    def _collect(self) -> tuple[list, list, dict]:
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

"""The CUDA scan: hands Paddle's GPU tensors to the launcher, on Paddle's current stream."""

from __future__ import annotations

import functools
from collections import defaultdict
from ctypes import c_size_t, c_uint64, c_void_p
from math import prod
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ..framework.tensors import allocate_bytes, current_cuda_stream, has_memory, place_key
from . import driver
from .launcher import Launcher
from .readings import F32, WIDTHS
from .sheet import Sheet, kind_of, real_layout

# Outputs are held, and their scan put off, until this many bytes wait. A large one is thus scanned at once, from L2.
_HOLD_BYTES = 4 << 20

_idle: dict[int, list[Launcher]] = defaultdict(list)  # freeing device memory would wait for the device


class CudaSheet(Sheet):
    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet], index: int) -> None:
        super().__init__(place, make_sheet)
        self._index = index
        idle = _idle[index]
        self._launcher = idle.pop() if idle else Launcher(index, functools.partial(current_cuda_stream, index))
        self._held: list[Any] = []
        self._held_bytes = 0
        self._behind: tuple[int, Any] | None = None

    def add(self, tensor: Any) -> None:
        self._queue(tensor, not tensor.stop_gradient)
        if self._held_bytes > _HOLD_BYTES or self._behind:
            self.flush()

    def add_floats(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            self._queue(tensor, True)
        self._held_bytes = 0  # gradients and weights stay alive anyway

    def add_behind(self, tensor: Any) -> None:
        """Its scan is launched after the next tensor's, and the device skips it if that one was finite."""
        usual = tensor.is_dense() and has_memory(tensor) and tensor.is_contiguous() and place_key(tensor) == self.place
        if usual and kind_of(tensor) is not None and prod(tensor.shape) * 4 > _HOLD_BYTES and not self._behind:
            self._behind = (len(self.kinds), tensor)
            self.kinds.append(-1)
        else:
            self.add(tensor)

    def _queue(self, tensor: Any, is_float: bool) -> None:
        if not (tensor.is_dense() and has_memory(tensor)) or place_key(tensor) != self.place:
            return self._divert(tensor)
        width = tensor.element_size()
        kind = F32 if is_float and width == 4 else kind_of(tensor)
        size = prod(tensor.shape) * width
        if kind is None or not size:
            return self._divert(tensor)
        kinds = self.kinds
        if tensor.is_contiguous():
            self._launcher.add(len(kinds), tensor.data_ptr(), size // WIDTHS[kind], kind)
            self._held.append(tensor)
            self._held_bytes += size
        else:
            self._launcher.scan_strided(len(kinds), tensor.data_ptr(), *real_layout(tensor, WIDTHS[kind]), kind)
        return kinds.append(kind)

    def flush(self) -> None:
        self._launcher.flush()
        self._held, self._held_bytes = [], 0
        if self._behind:
            (slot, tensor), self._behind = self._behind, None
            kind = kind_of(tensor) or 0
            elements = prod(tensor.shape) * tensor.element_size() // WIDTHS[kind]
            covered = len(self.kinds) > slot + 1
            self._launcher.add(slot, tensor.data_ptr(), elements, kind, guarded=covered)
            self._held.append(tensor)
            if not covered:
                self.kinds[slot] = kind
                self.flush()

    def request(self) -> None:
        self.flush()
        self._launcher.request(len(self.kinds))
        self._held = []
        super().request()

    def ready(self) -> bool:
        return self._launcher.ready()

    def _collect(self) -> tuple[np.ndarray, np.ndarray, dict]:
        return self._launcher.collect()

    def save(self, tensors: Sequence[Any]) -> Callable[[], None]:
        if not all(tensor.is_contiguous() and place_key(tensor) == self.place for tensor in tensors):
            return super().save(tensors)
        sizes = [prod(tensor.shape) * tensor.element_size() for tensor in tensors]
        buffer = allocate_bytes(sum(sizes), self._index)
        self._launcher.gather(buffer.data_ptr(), [(tensor.data_ptr(), size) for tensor, size in zip(tensors, sizes)])

        def restore() -> None:
            source, stream = buffer.data_ptr(), c_void_p(current_cuda_stream(self._index))
            with driver.context(self._index):
                for tensor, size in zip(tensors, sizes):
                    here = has_memory(tensor) and place_key(tensor) == self.place
                    if here and prod(tensor.shape) * tensor.element_size() == size:
                        target = c_uint64(tensor.data_ptr())
                        driver.call("cuMemcpyDtoDAsync_v2", target, c_uint64(source), c_size_t(size), stream)
                    source += size

        return restore

    def close(self) -> None:
        if self.kinds and not self._requested:
            self.request()  # clears the slots for the next user
        _idle[self._index].append(self._launcher)
        del self._launcher

"""The CUDA scan: hands Paddle's GPU tensors to the launcher, on Paddle's current stream."""

from __future__ import annotations

import functools
from math import prod
from typing import Callable, NamedTuple, Sequence

from ..core.arrays import Counts
from ..framework import gpu
from ..framework.tensors import Tensor, size_of
from .backup import back_up_if_bad
from .launcher import Launcher, pack_copies, pack_scans
from .layout import Layout, kind_of, layout_to_copy, real_strides
from .readings import NOT_MEASURED, WIDTHS
from .scanner import Restore, Scanner

_scanners: list[CudaScanner] = []  # none is ever freed, since freeing device memory would wait for the device


def _leave_stream() -> None:
    for scanner in _scanners:
        scanner.leave_stream()


gpu.stream_listeners.append(_leave_stream)


class _PutOff(NamedTuple):
    """The scan of a tensor that may turn out to need reading only if the next one is non-finite."""

    slot: int
    tensor: Tensor
    kind: int


class CudaScanner(Scanner):
    """Has a launcher of its own, and with it slots on the device."""

    hold_elements = 1 << 20  # a large output is thus scanned at once, while much of it is still in L2

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner], index: int) -> None:
        self._index = index
        self._launcher = Launcher(index, functools.partial(gpu.current_stream, index), gpu.sees_stream_changes)
        self._put_off: _PutOff | None = None
        self._is_vouched = False  # of the scan that is put off
        super().__init__(place, make_scanner)
        _scanners.append(self)

    def add(self, tensor: Tensor) -> None:
        kind = self._kind_if_large(tensor)
        if kind is None:
            super().add(tensor)
            return
        if self._held:
            self.flush()
        self._launcher.scan(len(self._kinds), tensor.data_ptr(), prod(tensor.shape), kind)
        self._kinds.append(kind)
        if self._put_off:
            self._launch_put_off(guarded=self._is_vouched)

    def add_behind(self, tensor: Tensor) -> None:
        """Its scan is launched after the next tensor's, and once vouched for is skipped if that one was finite."""
        kind = None if self._put_off else self._kind_if_large(tensor)
        if kind is None:
            self.add(tensor)
            return
        if self._held:
            self.flush()
        self._put_off, self._is_vouched = _PutOff(len(self._kinds), tensor, kind), False
        self._kinds.append(NOT_MEASURED)

    @property
    def waiting(self) -> Tensor | None:
        return self._put_off.tensor if self._put_off else None

    def vouch(self) -> None:
        self._is_vouched = True

    def _kind_if_large(self, tensor: Tensor) -> int | None:
        """None unless it is a large, contiguous, real tensor on this device."""
        if prod(tensor.shape) <= self.hold_elements or not (self._is_here(tensor) and tensor.is_contiguous()):
            return None
        kind = kind_of(tensor)
        return kind if kind is not None and WIDTHS[kind] == tensor.element_size() else None

    def _launch_put_off(self, guarded: bool) -> None:
        """Launch the scan that was put off. Its address is asked for only now, since Paddle may have moved it."""
        assert self._put_off is not None
        slot, tensor, kind = self._put_off
        self._put_off = None
        if not self._is_here(tensor):  # the program has freed it
            return
        self._launcher.add(slot, tensor.data_ptr(), prod(tensor.shape), kind, guarded)
        self._launcher.flush()
        if not guarded:
            self._kinds[slot] = kind

    def flush(self) -> None:
        if self._put_off:  # nothing came after it that could stand guard
            self._launch_put_off(guarded=False)
        super().flush()
        self._launcher.flush()

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        slot, address = len(self._kinds), tensor.data_ptr()
        if tensor.is_contiguous():
            self._launcher.scan(slot, address, size_of(tensor) // WIDTHS[kind], kind)
        else:
            self._launcher.scan_strided(slot, address, *real_strides(tensor, WIDTHS[kind]), kind)

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        if "scan" not in layout.plans:
            layout.plans["scan"] = pack_scans(layout.sizes, layout.kinds)
        self._launcher.scan_table(layout.plans["scan"], addresses, len(self._kinds))

    def _request(self, guard_from: int) -> None:
        self._launcher.request(len(self._kinds), guard_from)

    def ready(self) -> bool:
        return self._launcher.ready()

    def flag(self) -> Tensor | None:
        if self._others:
            return None
        flag = gpu.allocate(1, self._index, "int64")
        self._launcher.copy_flag(flag.data_ptr())
        return flag

    def _collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        return self._launcher.collect()

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> Callable[[int, int, int], None]:
        if "copy" not in layout.plans:
            layout.plans["copy"] = pack_copies(layout.sizes)
        launcher, buffer = self._launcher, gpu.allocate(sum(layout.sizes), self._index)
        addresses = list(map(Tensor.data_ptr, tensors))  # an allocation may have moved them
        launcher.gather(layout.plans["copy"], addresses, buffer.data_ptr())
        return lambda address, offset, size: launcher.copy(address, buffer.data_ptr() + offset, size)

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scanner) -> Restore | None:
        if not isinstance(earlier, CudaScanner) or earlier.place != self.place:
            return None
        layout = layout_to_copy(tensors, self.place)
        if layout is None or self._others or earlier._others:
            return None
        return back_up_if_bad([self._launcher, earlier._launcher], self._index, tensors, layout)

    def _discard(self) -> None:
        self._held.clear()
        if self._kinds and not self._is_requested:
            self.request()  # clears the slots for the next user
        super()._discard()

    def leave_stream(self) -> None:
        self._launcher.leave_stream(has_scans=self.pool is not None and not gpu.is_capturing())

"""The CPU and CUDA scanners with the compiled core's queue in front. What it declines takes the Python way."""

from __future__ import annotations

from typing import Any, Callable

from .. import native
from ..core.arrays import Counts
from ..framework.tensors import Tensor, only_cpu_exists
from .cuda import CudaScanner
from .host import HostScanner
from .launcher import tally
from .layout import kind_of
from .scanner import Scanner

_Queue: Any = native.scan_queue()
native.share(Counts=Counts, kind_of=kind_of, tally=tally)  # native/queue.c and launches.c


class CompiledHostScanner(_Queue, HostScanner):
    """Scans each tensor as it is added, while that is still in the cache."""

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner]) -> None:
        super().__init__(place, make_scanner)
        self._all_are_here = only_cpu_exists()


class CompiledCudaScanner(_Queue, CudaScanner):
    """Packs, launches and collects in C, with the slots of the same launcher."""

    _request, ready, _collect = _Queue.request_slots, _Queue.has_slots, _Queue.collect_slots

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner], index: int) -> None:
        super().__init__(place, make_scanner, index)
        self.connect(self._launcher, self._launcher.entry_points())

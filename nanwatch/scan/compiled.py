"""Puts the compiled core's queue in front of the CPU and CUDA scanners.

The queue takes ordinary tensors, and leaves any other to the scanner's Python code. With the Python core the queue
classes are empty, so the scanner's Python code takes every tensor.
"""

from __future__ import annotations

from typing import Callable

from .. import native
from ..core.arrays import Counts
from ..framework.tensors import Tensor, only_cpu_exists
from .cuda import CudaScanner
from .host import HostScanner
from .launcher import counters
from .layout import kind_of
from .scanner import Scanner


class QueuedHostScanner(native.Queue, HostScanner):
    """Lets the queue scan each tensor as it is added, while the tensor is still in the cache."""

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner]) -> None:
        super().__init__(place, make_scanner)
        self._all_are_here = only_cpu_exists()  # the queue then need not ask where a tensor is


class QueuedCudaScanner(native.CudaQueue, CudaScanner):
    """Lets the queue pack, launch and collect scans. It uses the same results on the device as the launcher does."""

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner], device: int) -> None:
        super().__init__(place, make_scanner, device)
        self.connect(self._launcher, self._launcher.entry_points())


# For native/queue.c and native/launches.c
native.share(Counts=Counts, kind_of=kind_of, counters=counters)

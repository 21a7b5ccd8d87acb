"""The CPU and CUDA scanners with the compiled core's queue in front. What it declines takes the Python way."""

from __future__ import annotations

from typing import Any, Callable

from ..core.arrays import Counts
from ..framework.tensors import Tensor, only_cpu_exists
from ..native import compiled
from .cuda import CudaScanner
from .host import HostScanner
from .launcher import tally
from .layout import kind_of
from .scanner import Scanner

_idle_host_queues: list[Any] = []


def _connect(scanner: Any, queue: Any) -> None:
    scanner.add, scanner.add_behind = queue.add, queue.add_behind
    scanner.add_all, scanner.flush = queue.add_all, queue.flush


class CompiledHostScanner(HostScanner):
    """Scans each tensor as it is added, while that is still in the cache."""

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner]) -> None:
        if only_cpu_exists():
            self._queue = _idle_host_queues.pop() if _idle_host_queues else compiled.Queue(kind_of, None)
        else:
            self._queue = compiled.Queue(kind_of, self._is_here)
        _connect(self, self._queue)
        super().__init__(place, make_scanner)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._scanned: tuple[list[float], list[float], dict[int, tuple]] = ([], [], {})
        self._queue.begin(self._scan_alone, self._kinds, self._held, *self._scanned)

    def _collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        peaks, scalars, bad = self._scanned
        return self._collect_into(peaks, scalars, {slot: Counts(*counts) for slot, counts in bad.items()})

    def close(self) -> None:
        self._queue.end()
        if only_cpu_exists():
            _idle_host_queues.append(self._queue)


class CompiledCudaScanner(CudaScanner):
    """Packs and launches in C, into the slots of the same launcher."""

    def _start_afresh(self) -> None:
        super()._start_afresh()
        launcher = self._launcher
        if launcher.queue is None:
            launcher.queue = compiled.Queue(kind_of, None, launcher, launcher.entry_points())
        _connect(self, launcher.queue)
        launcher.queue.begin(self._scan_alone, self._kinds, self._held, [], [], {})

    def close(self) -> None:
        self._held.clear()
        if self._kinds and not self._is_requested:
            self.request()
        tally["launches"] += self._launcher.queue.end()
        super().close()

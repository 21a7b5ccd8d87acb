"""Picks the scanner that suits a tensor's device."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Iterable, Sequence

from ..core.arrays import F32, Counts
from ..fault import summarise
from ..framework.tensors import Tensor, device_name, has_memory, only_cpu_exists, place_key, to_host
from ..messages import say
from ..report.notices import warn
from .compiled import QueuedCudaScanner, QueuedHostScanner
from .driver import CudaError
from .portable import PortableScanner
from .readings import Readings
from .scanner import Restore, Scanner

_CPU_PLACE = "Place(cpu)"
_GPU_PREFIX = "gpu:"

_idle_scanners: defaultdict[str, list[Scanner]] = defaultdict(list)  # by place
_devices_without_kernel: set[str] = set()


def scanner_for(tensor: Tensor) -> Scanner:
    """Return a scanner for the tensor's device. Nobody else uses it until the caller closes it."""
    return scanner_for_any([tensor])


def scanner_for_any(tensors: Iterable[Tensor]) -> Scanner:
    """Return a scanner for the device of the first tensor that has memory. Sharding leaves some without."""
    place = _first_place(tensors)
    pool = _idle_scanners[place]
    try:
        scanner = pool.pop()
    except IndexError:
        scanner = _new_scanner(place)
    scanner.lend_from(pool)
    return scanner


def _first_place(tensors: Iterable[Tensor]) -> str:
    for tensor in tensors:
        if has_memory(tensor):
            if only_cpu_exists():
                return _CPU_PLACE
            return place_key(tensor)
    return _CPU_PLACE


def _new_scanner(place: str) -> Scanner:
    device = device_name(place)
    if device == "cpu":
        return QueuedHostScanner(place, scanner_for)
    if device.startswith(_GPU_PREFIX) and device not in _devices_without_kernel:
        number = int(device[len(_GPU_PREFIX) :])
        try:
            return QueuedCudaScanner(place, scanner_for, number)
        except CudaError as error:
            _devices_without_kernel.add(device)
            warn(say("no_cuda_kernel", device=device, error=error))
    return PortableScanner(place, scanner_for)


def scan_now(tensors: Sequence[Tensor]) -> Readings:
    """Scan the tensors and wait for the results."""
    if not tensors:
        return Readings([], [], [], {})
    scanner = scanner_for_any(tensors)
    scanner.add_all(tensors)
    readings = scanner.read()
    scanner.close()  # not in a `finally`: a scanner that was interrupted must not be used again
    return readings


def scan_copies(tensors: Sequence[Tensor]) -> Readings:
    """Scan copies of the tensors in NumPy. This is the slowest and plainest way, for when a scanner has failed."""
    peaks = []
    scalars = []
    bad = {}
    for index, tensor in enumerate(tensors):
        summary = summarise(to_host(tensor))
        lowest = _number_or_zero(summary.min)
        highest = _number_or_zero(summary.max)
        peaks.append(max(abs(lowest), abs(highest)))
        if summary.bad:
            scalars.append(math.nan)
            bad[index] = Counts(summary.nan, summary.posinf, summary.neginf)
        else:
            scalars.append(highest)
    return Readings(peaks, scalars, [F32] * len(peaks), bad)


def _number_or_zero(number: float | None) -> float:
    if not number:
        return 0.0
    return number


def save_values(tensors: Sequence[Tensor]) -> Restore:
    """Copy the tensors' values without waiting, and return the function that puts them back."""
    usable = [tensor for tensor in tensors if has_memory(tensor)]
    if not usable:
        return lambda: None
    scanner = scanner_for(usable[0])
    try:
        return scanner.save(usable)
    finally:
        scanner.close()

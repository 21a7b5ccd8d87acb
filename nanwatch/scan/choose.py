"""Picks the scan that suits a tensor's device."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable, Iterable, Sequence

from .. import native
from ..core.arrays import F32, Counts
from ..fault import summarise
from ..framework.tensors import Tensor, device_name, has_memory, only_cpu_exists, place_key, to_host
from ..messages import say
from ..report.notices import warn
from .cuda import CudaScanner
from .driver import CudaError
from .host import HostScanner
from .portable import PortableScanner
from .readings import Readings
from .scanner import Scanner

if native.scan_queue() is not None:
    from .compiled import CompiledCudaScanner, CompiledHostScanner

_idle: defaultdict[str, list[Scanner]] = defaultdict(list)  # by place
_without_kernel: set[str] = set()


def scanner_for(tensor: Tensor) -> Scanner:
    """Give a scanner for the tensor's device. It is the caller's alone, until that closes it."""
    return scanner_for_any([tensor])


def scanner_for_any(tensors: Iterable[Tensor]) -> Scanner:
    """Give a scanner for the device of the first tensor that has memory. Sharding leaves some without."""
    first = next(filter(has_memory, tensors), None)
    place = "Place(cpu)"
    if first is not None and not only_cpu_exists():
        place = place_key(first)
    pool = _idle[place]
    try:
        scanner = pool.pop()
    except IndexError:
        scanner = _new_scanner(place)
    scanner.pool = pool
    return scanner


def _new_scanner(place: str) -> Scanner:
    device = device_name(place)
    if device == "cpu":
        return (HostScanner if native.scan_queue() is None else CompiledHostScanner)(place, scanner_for)
    if device.startswith("gpu:") and device not in _without_kernel:
        try:
            return (CudaScanner if native.scan_queue() is None else CompiledCudaScanner)(
                place, scanner_for, int(device[4:])
            )
        except CudaError as error:
            _without_kernel.add(device)
            warn(say("no_cuda_kernel", device=device, error=error))
    return PortableScanner(place, scanner_for)


def scan_now(tensors: Sequence[Tensor]) -> Readings:
    """Scan the tensors and wait for the answer."""
    if not tensors:
        return Readings([], [], [], {})
    scanner = scanner_for_any(tensors)
    scanner.add_all(tensors)
    readings = scanner.read()
    scanner.close()  # not after an exception: a scanner that was cut short must not serve again
    return readings


def scan_copies(tensors: Sequence[Tensor]) -> Readings:
    """The same answer by the slowest and plainest way, for when a scanner has failed."""
    summaries = [summarise(to_host(tensor)) for tensor in tensors]
    peaks = [max(abs(each.min or 0.0), abs(each.max or 0.0)) for each in summaries]
    scalars = [math.nan if each.bad else each.max or 0.0 for each in summaries]
    bad = {slot: Counts(each.nan, each.posinf, each.neginf) for slot, each in enumerate(summaries) if each.bad}
    return Readings(peaks, scalars, [F32] * len(peaks), bad)


def save_values(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Copy the tensors' values without waiting. Returns the function that puts them back."""
    usable = [tensor for tensor in tensors if has_memory(tensor)]
    if not usable:
        return lambda: None
    scanner = scanner_for(usable[0])
    try:
        return scanner.save(usable)
    finally:
        scanner.close()

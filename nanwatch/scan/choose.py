"""Picks the scan that suits a tensor's device."""

from __future__ import annotations

from typing import Any

from ..errors import warn
from ..framework.tensors import device_name, place_key
from .cuda import CudaSheet
from .driver import CudaError
from .host import HostSheet
from .portable import PortableSheet
from .readings import Readings
from .sheet import Sheet

_without_kernel: set[str] = set()


def sheet_for(tensor: Any) -> Sheet:
    place = place_key(tensor)
    device = device_name(place)
    if device == "cpu":
        return HostSheet(place, sheet_for)
    if device.startswith("gpu:") and device not in _without_kernel:
        try:
            return CudaSheet(place, sheet_for, int(device[4:]))
        except CudaError as error:
            _without_kernel.add(device)
            warn(f"its CUDA kernel cannot run on {device} ({error}), so it checks with Paddle's slower ops.")
    return PortableSheet(place, sheet_for)


def scan_now(tensors: list[Any]) -> Readings:
    """Scan at least one tensor and wait for the answer."""
    sheet = sheet_for(tensors[0])
    try:
        for tensor in tensors:
            sheet.add(tensor)
        return sheet.read()
    finally:
        sheet.close()

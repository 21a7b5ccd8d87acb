"""Calls the few functions of the CUDA driver API that nanwatch needs. This needs no toolkit and no compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import byref, c_int, c_void_p
from typing import Any, Iterator

# The driver's numbers for two attributes of a device.
_COMPUTE_MAJOR = 75
_COMPUTE_MINOR = 76

_MAX_NAME_BYTES = 256


class CudaError(RuntimeError):
    """The driver is missing, or one of its functions has failed."""


@functools.lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    """Load the driver and start it."""
    if sys.platform == "win32":
        file_name = "nvcuda.dll"
    else:
        file_name = "libcuda.so.1"
    try:
        cuda = ctypes.CDLL(file_name)
    except OSError as error:
        raise CudaError("no NVIDIA driver is installed") from error
    status = cuda.cuInit(0)
    if status:
        raise CudaError(f"the NVIDIA driver did not start (error {status})")
    return cuda


def call(name: str, *args: Any) -> None:
    """Call a function of the driver, and raise CudaError if it fails."""
    status = getattr(library(), name)(*args)
    if status:
        raise CudaError(f"{name} failed: {_error_name(status)}")


def _error_name(status: int) -> str:
    """Return the driver's name for an error, or the number if it has none."""
    text = ctypes.c_char_p()
    library().cuGetErrorName(status, byref(text))
    if not text.value:
        return str(status)
    return text.value.decode()


def fetch(result_type: Any, name: str, *args: Any) -> Any:
    """Call a function whose first parameter receives its result, and return that result."""
    result = result_type()
    call(name, byref(result), *args)
    return result


@functools.lru_cache(maxsize=None)
def _primary_context(device: int) -> c_void_p:
    handle = fetch(c_int, "cuDeviceGet", device)
    return fetch(c_void_p, "cuDevicePrimaryCtxRetain", handle)


@contextlib.contextmanager
def context(device: int) -> Iterator[None]:
    """Enter the device's primary context, which is the one that frameworks allocate in."""
    call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def cuda_version() -> tuple[int, int]:
    """Return the major and minor version of the newest CUDA that the driver supports."""
    number = fetch(c_int, "cuDriverGetVersion").value  # 12040 stands for 12.4
    major = number // 1000
    minor = number % 1000 // 10
    return major, minor


def card(device: int) -> tuple[str, int]:
    """Return the name of a GPU and its architecture, such as 90 for sm_90."""
    handle = fetch(c_int, "cuDeviceGet", device)
    name = ctypes.create_string_buffer(_MAX_NAME_BYTES)
    call("cuDeviceGetName", name, len(name), handle)
    major = fetch(c_int, "cuDeviceGetAttribute", _COMPUTE_MAJOR, handle).value
    minor = fetch(c_int, "cuDeviceGetAttribute", _COMPUTE_MINOR, handle).value
    return name.value.decode(), major * 10 + minor

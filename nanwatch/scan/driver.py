"""The few calls of the CUDA driver API that nanwatch needs. It needs no toolkit and no compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import byref, c_int, c_void_p
from typing import Any, Iterator

_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76


class CudaError(RuntimeError):
    pass


@functools.lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise CudaError("no NVIDIA driver is installed") from error
    status = cuda.cuInit(0)
    if status:
        raise CudaError(f"the NVIDIA driver did not start (error {status})")
    return cuda


def call(name: str, *args: Any) -> None:
    status = getattr(library(), name)(*args)
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorName(status, byref(text))
        raise CudaError(f"{name} failed: {(text.value or b'').decode() or status}")


def fetch(kind: Any, name: str, *args: Any) -> Any:
    """Call a function whose first parameter receives its result."""
    result = kind()
    call(name, byref(result), *args)
    return result


@functools.lru_cache(maxsize=None)
def _primary_context(index: int) -> c_void_p:
    return fetch(c_void_p, "cuDevicePrimaryCtxRetain", fetch(c_int, "cuDeviceGet", index))


@contextlib.contextmanager
def context(index: int) -> Iterator[None]:
    """Enter the device's primary context, which is the one that frameworks allocate in."""
    call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = fetch(c_int, "cuDriverGetVersion").value
    return number // 1000, number % 1000 // 10


def card(index: int) -> tuple[str, int]:
    """The name of a GPU and its architecture, as in 90 for sm_90."""
    device = fetch(c_int, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    major, minor = (fetch(c_int, "cuDeviceGetAttribute", key, device).value for key in (_COMPUTE_MAJOR, _COMPUTE_MINOR))
    return name.value.decode(), major * 10 + minor

"""Maps a file into memory without keeping it open. Python's own `mmap` holds a descriptor for each map."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from typing import BinaryIO

_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(file: BinaryIO, size: int) -> memoryview:
    """Return a writable view of a file's first `size` bytes. The map lasts for as long as any view of it."""
    if sys.platform == "win32":  # there a map holds a handle, and a process may have very many of those
        return memoryview(mmap.mmap(file.fileno(), size))

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    length = ctypes.c_size_t(size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    offset = ctypes.c_int64(0)
    address = libc.mmap(None, length, protection, mmap.MAP_SHARED, file.fileno(), offset)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))

    memory = (ctypes.c_char * size).from_address(address)
    unmap = weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length)
    unmap.atexit = False  # exit handlers may still write to it
    return memoryview(memory).cast("B")

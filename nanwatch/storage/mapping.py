"""Maps a file into memory without keeping it open. Python's own `mmap` holds a descriptor for each map."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from typing import BinaryIO


def mapped(file: BinaryIO, size: int) -> memoryview:
    """The map lasts for as long as any view of it."""
    if sys.platform == "win32":  # there it holds a handle, of which there is no shortage
        return memoryview(mmap.mmap(file.fileno(), size))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    access, length = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(size)
    address = libc.mmap(None, length, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(memory).cast("B")

"""Has the Python stack written to a file when a signal ends the process.

faulthandler does this in C, then passes the signal to the earlier handler: Paddle's, the user's or the default.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import signal
import sys
import threading
from pathlib import Path
from typing import Any, BinaryIO

from ..storage.folder import RunFolder

_NAMES = ("SIGTERM", "SIGFPE", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _SignalStack(ctypes.Structure):
    _flags, _size = ("flags", ctypes.c_int), ("size", ctypes.c_size_t)
    _fields_ = [("start", ctypes.c_void_p), *([_flags, _size] if sys.platform == "linux" else [_size, _flags])]


_roomy_stacks: dict[int, mmap.mmap] = {}  # by thread; a handler may need one until the process ends


def _enlarge_signal_stack() -> None:
    """faulthandler runs the earlier handler on its own small stack, which lies in the heap.

    Paddle's handler overflows that, and the process then dies of a corrupted heap with another signal.
    """
    if sys.platform != "win32":
        memory = _roomy_stacks.setdefault(threading.get_ident(), mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE))
        stack = _SignalStack(start=ctypes.addressof(ctypes.c_char.from_buffer(memory)), size=len(memory), flags=0)
        ctypes.CDLL(None).sigaltstack(ctypes.byref(stack), None)


class StackFile:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path: Path
        self._file: BinaryIO
        self.path, self._file = folder.create(".stack")
        self._before: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
        # faulthandler has one output. If the user has chosen it, it stays theirs.
        self.sees_crashes = not faulthandler.is_enabled()
        if self.sees_crashes:
            faulthandler.enable(self._file)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, self._file, chain=True)
        _enlarge_signal_stack()

    def release(self) -> None:
        """faulthandler puts back the handlers that it found, which would undo any that the user has set since."""
        newer = {
            number: signal.getsignal(number) for number in _SIGNALS if signal.getsignal(number) != self._before[number]
        }
        if hasattr(faulthandler, "unregister"):
            faulthandler.unregister(signal.SIGTERM)
        if self.sees_crashes:
            faulthandler.disable()
        for number, handler in newer.items():
            with contextlib.suppress(ValueError, TypeError):
                signal.signal(number, handler)
        self._file.close()

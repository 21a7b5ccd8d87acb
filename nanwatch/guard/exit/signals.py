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
import weakref
from pathlib import Path
from typing import Any, BinaryIO, Callable

from ...framework.patches import Patches
from ...storage.folder import RunFolder

_NAMES = ("SIGTERM", "SIGFPE", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_STDERR = 2
_SIGNAL_STACK_BYTES = 2 << 20


def _signal_stack_fields() -> list[tuple[str, type]]:
    start = ("start", ctypes.c_void_p)
    flags = ("flags", ctypes.c_int)
    size = ("size", ctypes.c_size_t)
    if sys.platform == "linux":
        return [start, flags, size]
    return [start, size, flags]


class _SignalStack(ctypes.Structure):
    """C's `stack_t`."""

    _fields_ = _signal_stack_fields()


_roomy_stacks: dict[int, mmap.mmap] = {}  # by thread; a handler may need one until the process ends


def _enlarge_signal_stack() -> None:
    """Give this thread's signal handlers a larger stack.

    faulthandler runs the earlier handler on its own small stack, which lies in the heap. Paddle's handler overflows
    that, and the process then dies of a corrupted heap with another signal.
    """
    if sys.platform != "win32":
        memory = _roomy_stacks.setdefault(threading.get_ident(), mmap.mmap(-1, _SIGNAL_STACK_BYTES, mmap.MAP_PRIVATE))
        stack = _SignalStack(start=ctypes.addressof(ctypes.c_char.from_buffer(memory)), size=len(memory), flags=0)
        ctypes.CDLL(None).sigaltstack(ctypes.byref(stack), None)


class _Outlet:
    """Stands for the stack file. faulthandler alone holds it, and lets go once the program gives it another file."""

    def __init__(self, file: BinaryIO) -> None:
        self.fileno = file.fileno


def _is_registered(number: int) -> bool:
    """Return whether the program has registered a signal with faulthandler, which has no way to ask that."""
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    spare = max(signal.valid_signals())
    if handler_of(spare):
        return False
    faulthandler.register(spare, _STDERR)
    faulthandlers = handler_of(spare)
    faulthandler.unregister(spare)
    return handler_of(number) == faulthandlers


class StackFile:
    """The file for the stack. It uses faulthandler only for what the program does not, and only until that does."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path: Path
        self._file: BinaryIO
        self.path, self._file = folder.create(".stack")
        self._before: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
        self._outlets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._patches = Patches()
        self.sees_crashes = not faulthandler.is_enabled()
        if self.sees_crashes:
            faulthandler.enable(self._outlets.setdefault("crashes", _Outlet(self._file)))
            self._patches.wrap(faulthandler, "is_enabled", self._is_enabled_by_the_program)
        if hasattr(faulthandler, "register") and not _is_registered(signal.SIGTERM):
            faulthandler.register(signal.SIGTERM, self._outlets.setdefault("SIGTERM", _Outlet(self._file)), chain=True)
        _enlarge_signal_stack()

    def _is_enabled_by_the_program(self, is_enabled: Callable[[], bool]) -> bool:
        """Hide nanwatch's use of faulthandler. A program may enable it only if it finds it off."""
        return is_enabled() and "crashes" not in self._outlets

    def release(self) -> None:
        """Give faulthandler back, and close the file."""
        # faulthandler puts back the handlers that it found, which would undo any that the program has set since.
        newer = {}
        for number in _SIGNALS:
            if signal.getsignal(number) != self._before[number]:
                newer[number] = signal.getsignal(number)
        self._patches.undo()
        released = []
        if "SIGTERM" in self._outlets:
            faulthandler.unregister(signal.SIGTERM)
            released.append(signal.SIGTERM)
        if "crashes" in self._outlets:
            faulthandler.disable()
            released += [number for number in _SIGNALS if number != signal.SIGTERM]
        for number in newer.keys() & released:
            with contextlib.suppress(ValueError, TypeError):
                signal.signal(number, newer[number])
        self._file.close()

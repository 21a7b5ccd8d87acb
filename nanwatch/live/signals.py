"""Has the Python stack written to a file when a signal ends the process.

faulthandler does this in C, then passes the signal to the earlier handler: Paddle's, the user's or the default.
"""

from __future__ import annotations

import contextlib
import faulthandler
import signal
from pathlib import Path
from typing import Any, BinaryIO

from ..report.folder import RunFolder

_NAMES = ("SIGTERM", "SIGFPE", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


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

"""Tells whether a process of this machine is running."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

_PID_LIMIT = 1 << 31

# From the Windows API
_PROCESS_QUERY_LIMITED_INFORMATION = 0x1000
_STILL_ACTIVE = 259
_ERROR_ACCESS_DENIED = 5


def is_running(pid: int) -> bool:
    """Return whether the process with this id exists and has not ended."""
    if not 0 < pid < _PID_LIMIT:
        return False
    if sys.platform == "win32":  # there, `os.kill` would end the process
        return _is_running_on_windows(ctypes.windll.kernel32, pid)
    try:
        os.kill(pid, 0)
    except PermissionError:  # it is another user's
        return True
    except OSError:
        return False
    return not _is_zombie(pid)


def _is_zombie(pid: int) -> bool:
    """Return whether a process has ended, and only waits for its parent to notice. False where there is no /proc."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    after_name = stat.rpartition(") ")[2]
    return after_name.startswith("Z")


def _is_running_on_windows(kernel: Any, pid: int) -> bool:
    handle = ctypes.c_void_p(kernel.OpenProcess(_PROCESS_QUERY_LIMITED_INFORMATION, False, pid))
    if not handle:
        return kernel.GetLastError() == _ERROR_ACCESS_DENIED
    status = ctypes.c_ulong()
    kernel.GetExitCodeProcess(handle, ctypes.byref(status))
    kernel.CloseHandle(handle)
    return status.value == _STILL_ACTIVE

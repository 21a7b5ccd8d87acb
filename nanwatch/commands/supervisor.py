"""Runs a child process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from types import FrameType

_FORWARDED = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]
_PR_SET_PDEATHSIG = 1


def supervise(command: list[str], env: dict[str, str]) -> subprocess.Popen:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    # If this process is killed outright, the training must not live on as an orphan.
    die_with_parent = prctl and (lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)))
    child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=die_with_parent)

    def forward(number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT or not _terminal_sends_interrupts():
            child.send_signal(number)

    earlier = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        child.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return child


def _terminal_sends_interrupts() -> bool:
    """Ctrl-C goes to the whole foreground group, so the child has it already."""
    try:
        return sys.platform == "win32" or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def exit_like(status: int) -> int:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the one worth keeping
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status

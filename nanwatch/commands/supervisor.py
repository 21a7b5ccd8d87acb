"""Runs a child process so that, seen from outside, this process behaves as the child does.

Signals are passed on to the child, the child dies with this process, and this process ends the way the child ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
from types import FrameType
from typing import Callable

_FORWARDED_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")  # Windows has only the first two
_FORWARDED_SIGNALS = [getattr(signal, name) for name in _FORWARDED_SIGNAL_NAMES if hasattr(signal, name)]
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_SIGNAL_STATUS_BASE = 128  # a shell reports a death by signal N as 128 + N


def supervise(command: list[str], env: dict[str, str]) -> subprocess.Popen:
    """Run a command, and forward signals to it until it ends. Return the process that has ended."""
    child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=_die_with_parent_hook())

    def forward(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and _terminal_interrupts_child():
            return
        child.send_signal(number)

    previous_handlers = {}
    for number in _FORWARDED_SIGNALS:
        previous_handlers[number] = signal.signal(number, forward)
    try:
        child.wait()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return child


def _die_with_parent_hook() -> Callable[[], object] | None:
    """Return a function by which a new child asks to be killed when its parent dies. Only Linux has one.

    If this process gets SIGKILL, which it cannot forward, the training must not go on without it.
    """
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return functools.partial(prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _terminal_interrupts_child() -> bool:
    """Return whether the child gets Ctrl-C directly. A terminal sends it to the whole foreground process group."""
    if sys.platform == "win32":
        return True
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # stdin is not a terminal
        return False


def exit_like(child: subprocess.Popen) -> int:
    """Return the child's exit status. If a signal killed the child, kill this process with the same signal."""
    if child.returncode >= 0:
        return child.returncode
    import resource  # Windows lacks this module, and has no negative return codes

    signal_number = -child.returncode
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of this process could replace the child's
    with contextlib.suppress(OSError):  # the handler of SIGKILL cannot be set
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    return _SIGNAL_STATUS_BASE + signal_number  # in case this process has survived the signal

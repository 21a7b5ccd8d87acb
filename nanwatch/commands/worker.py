"""Runs Paddle in a process of its own, where a crash is an answer and not the end of the command."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..api import require_paddle
from ..core.plain import to_plain
from ..errors import NoSuchDevice, UnreadableFile, brief

_WINDOWS_ERRORS = 0xC0000000  # the status of a process that an exception has ended


class Answer(NamedTuple):
    messages: list[Any]
    death: str | None  # how the worker ended, if not normally


def ask(function: str, *args: Any, patience: float | None = None, progress: bool = False) -> Answer:
    """Collect what our generator `module:function` yields. Raises ValueError if it refuses its input.

    `patience` is how many seconds it may take from one message to the next.
    """
    with tempfile.TemporaryDirectory(prefix="nanwatch-") as scratch:
        channel = Path(scratch, "messages")
        channel.touch()
        command = [sys.executable, "-m", __name__, function, str(channel), json.dumps(args)]
        errors = None if progress and sys.stderr.isatty() else subprocess.DEVNULL
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process:
            try:
                death = _await(process, channel, patience)
            finally:
                process.kill()
        messages = [json.loads(line) for line in channel.read_text().split("\n")[:-1]]
    last = messages[-1] if messages else {}
    if "refused" in last:
        raise ValueError(last["refused"])
    return Answer(messages[:-1], f"failed ({last['failed']})") if "failed" in last else Answer(messages, death)


def _await(process: subprocess.Popen, channel: Path, patience: float | None) -> str | None:
    heard = -1
    while process.returncode is None:
        if heard == channel.stat().st_size:
            return f"gave no answer for {patience:.0f} s"
        heard = channel.stat().st_size
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
    return describe_status(process.returncode)


def describe_status(status: int) -> str | None:
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    if status >= _WINDOWS_ERRORS:
        return f"crashed with status {status:#x}"
    return f"exited with status {status}" if status else None


def _serve(function: str, channel: str, args: str) -> None:
    with open(channel, "w") as file:

        def send(message: Any) -> None:
            print(json.dumps(to_plain(message)), file=file, flush=True)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                require_paddle()
            module, _, name = function.partition(":")
            for message in getattr(importlib.import_module(f"nanwatch.{module}"), name)(*json.loads(args)):
                send(message)
        except (UnreadableFile, NoSuchDevice) as error:
            send({"refused": str(error)})
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and error.name == "paddle"
            send({"refused": str(error)} if missing else {"failed": brief(error)})
    os._exit(0)  # a broken device may crash or hang while it is being shut down


if __name__ == "__main__":
    _serve(*sys.argv[1:])

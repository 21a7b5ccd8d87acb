"""Runs Paddle in a process of its own, so that a command can report a crash and does not die of it.

The worker sends messages through a file, the channel, as one line of JSON each. If it meets an exception, its last
message is `{"refused": why}` for bad input or a missing Paddle, and `{"failed": why}` for anything else.
"""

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
from typing import Any, Iterator, NamedTuple, TextIO

from ..api import require_paddle
from ..core.plain import to_plain
from ..errors import NoSuchDevice, UnreadableFile, brief

NO_ANSWER = "gave no answer"  # how the failure of a worker that hung begins
_FIRST_WINDOWS_CRASH_STATUS = 0xC0000000  # a process that an exception has ended has this status or a higher one


class Answer(NamedTuple):
    """Holds what a worker sent, and how it ended."""

    messages: list[Any]
    failure: str | None  # such as "died of SIGSEGV"; None if the worker ended normally


def ask(function: str, *args: Any, patience: float | None = None, shows_progress: bool = False) -> Answer:
    """Run a generator function in a worker, and collect what it yields. Raise ValueError if it refuses its input.

    Args:
        function: The function as `module:name`, where the module is relative to the `nanwatch` package.
        args: Its arguments, which travel as JSON.
        patience: How many seconds the worker may take from one message to the next. None sets no limit.
        shows_progress: Whether the worker's stderr is shown, if ours is a terminal.
    """
    if shows_progress and sys.stderr.isatty():
        stderr = None  # the worker inherits ours
    else:
        stderr = subprocess.DEVNULL

    with tempfile.TemporaryDirectory(prefix="nanwatch-") as scratch:
        channel = Path(scratch, "messages")
        channel.touch()
        command = [sys.executable, "-m", __name__, function, str(channel), json.dumps(args)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr) as process:
            try:
                failure = wait_for(process, channel, patience)
            finally:
                process.kill()
        messages = _read_messages(channel)

    if messages:
        last_message = messages[-1]
        if "refused" in last_message:
            raise ValueError(last_message["refused"])
        if "failed" in last_message:
            return Answer(messages[:-1], f"failed ({last_message['failed']})")
    return Answer(messages, failure)


def wait_for(process: subprocess.Popen, channel: Path, patience: float | None) -> str | None:
    """Wait until the worker ends, or sends nothing for `patience` seconds. Return how it failed, or None."""
    previous_size = None
    while process.returncode is None:
        size = channel.stat().st_size
        if size == previous_size:
            return f"{NO_ANSWER} for {patience:.0f} s"
        previous_size = size
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
    return describe_status(process.returncode)


def describe_status(status: int) -> str | None:
    """Describe how a process with this exit status failed. Return None if it did not."""
    if status == 0:
        return None
    if status < 0:
        return f"died of {_name_of_signal(-status)}"
    if status >= _FIRST_WINDOWS_CRASH_STATUS:
        return f"crashed with status {status:#x}"
    return f"exited with status {status}"


def _name_of_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # most real-time signals have no name
        return f"signal {number}"


def _read_messages(channel: Path) -> list[Any]:
    """Return the complete messages in the channel. A worker that died may have left half a line at the end."""
    complete_lines = channel.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete_lines]


# The rest of this file runs in the worker process.


def _serve(function: str, channel: str, json_args: str) -> None:
    """Send all that the function yields, and then end the process."""
    with open(channel, "w") as file:
        try:
            for message in _call(function, json.loads(json_args)):
                _send(message, file)
        except Exception as error:
            _send(_message_for(error), file)
    os._exit(0)  # skips the shutdown of Paddle, in which a broken device may crash or hang


def _call(function: str, args: list[Any]) -> Iterator[Any]:
    """Import Paddle, and call the generator function `module:name`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        require_paddle()
    module_name, _, function_name = function.partition(":")
    module = importlib.import_module(f"nanwatch.{module_name}")
    return getattr(module, function_name)(*args)


def _message_for(error: Exception) -> dict[str, str]:
    is_bad_input = isinstance(error, (UnreadableFile, NoSuchDevice))
    is_paddle_missing = isinstance(error, ModuleNotFoundError) and error.name == "paddle"
    if is_bad_input or is_paddle_missing:
        return {"refused": str(error)}
    return {"failed": brief(error)}


def _send(message: Any, file: TextIO) -> None:
    print(json.dumps(to_plain(message)), file=file, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])

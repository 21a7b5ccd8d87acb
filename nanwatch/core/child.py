"""Calls a function in a new Python process, so that a crash in it cannot end the user's program."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from ..errors import brief


class ChildFailed(Exception):
    """The child process gave no result."""


def call_in_child(function: Callable[..., Any], *args: Any, patience: float) -> Any:
    """Return `function(*args)`, or raise ChildFailed. The child prints nothing, and has `patience` seconds."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        with tempfile.TemporaryDirectory(prefix="nanwatch-") as scratch:
            call = Path(scratch, "call")
            answer = Path(scratch, "answer")
            call.write_bytes(pickle.dumps((function, args)))
            command = [sys.executable, "-m", __name__, str(call), str(answer)]
            quiet = subprocess.DEVNULL
            subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, env=environment, timeout=patience)
            if not answer.exists():
                raise ChildFailed("the child process crashed")
            failure, result = pickle.loads(answer.read_bytes())
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"the child process gave no answer for {patience:.0f} s") from None
    except OSError as error:
        raise ChildFailed(brief(error)) from None
    if failure is not None:
        raise ChildFailed(failure)
    return result


def _serve(call: str, answer: str) -> None:
    try:
        function, args = pickle.loads(Path(call).read_bytes())
        content = pickle.dumps((None, function(*args)))
    except Exception as error:
        content = pickle.dumps((brief(error), None))
    Path(answer).write_bytes(content)
    os._exit(0)  # skips the shutdown of Paddle, in which a broken device may crash or hang


if __name__ == "__main__":
    _serve(*sys.argv[1:])

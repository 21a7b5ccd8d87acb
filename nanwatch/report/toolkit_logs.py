"""Finds the log files of the toolkits. Their loggers stand apart, so a record of nanwatch's does not reach them."""

from __future__ import annotations

import logging
import os
import stat
import sys
from typing import Any, Sequence

_TOOLKITS = frozenset({"ppcls", "ppdet", "ppocr", "ppsci", "paddleclas", "paddlets", "paddlenlp", "paddleformers"})


def toolkit_log_files(besides: Sequence[logging.Handler]) -> list[logging.Handler]:
    """Return one handler for each open log file of a toolkit.

    A file is left out if it gets the text already, through stderr or through one of the handlers in `besides`.
    """
    covered = {_file_behind(getattr(handler, "stream", None)) for handler in besides}
    covered.add(_file_behind(sys.stderr))
    found: list[logging.Handler] = []
    for handler in _file_handlers():
        file = _file_behind(handler.stream)
        if file is not None and file not in covered:
            covered.add(file)
            found.append(handler)
    return found


def _file_handlers() -> list[logging.FileHandler]:
    handlers = []
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0].lower() in _TOOLKITS:
            handlers += [handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)]
    return handlers


def _file_behind(stream: Any) -> tuple[int, int] | None:
    """Identify the file that a stream writes to. Return None for a terminal, a pipe or a closed stream."""
    try:
        status = os.fstat(stream.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino

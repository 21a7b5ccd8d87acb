"""The post-mortem of an exception. It is printed at exit, after Python has printed the user's traceback."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from ..report.folder import RunFolder
from ..report.postmortem_console import announce_postmortem
from .files import discard

_MARK = "_nanwatch_post_mortem"


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def uncaught_exception() -> BaseException | None:
    """At exit: the exception that ended the program, if one did."""
    return None if is_interactive() or "pytest" in sys.modules else getattr(sys, "last_value", None)


class Aftermath:
    """A watch that ends in an exception cannot know whether someone will catch it, so its journal waits here."""

    def __init__(self) -> None:
        self._waiting: list[tuple[RunFolder, Path]] = []
        self._has_fault = False
        self._token = object()
        self._pid = os.getpid()

    def keep(self, place: tuple[RunFolder, Path], error: BaseException, has_fault: bool) -> None:
        if getattr(error, _MARK, None) != id(self._token):
            self.conclude(None)
            self._token = object()
            with contextlib.suppress(AttributeError):
                setattr(error, _MARK, id(self._token))
        self._waiting.append(place)
        self._has_fault |= has_fault
        self._pid = os.getpid()
        if has_fault and is_interactive():
            self.conclude(None)

    def conclude(self, uncaught: BaseException | None) -> None:
        waiting, has_fault, self._waiting, self._has_fault = self._waiting, self._has_fault, [], False
        if not waiting or self._pid != os.getpid():
            return
        chain: list[BaseException] = []
        while uncaught is not None and len(chain) < 20:
            chain.append(uncaught)
            uncaught = uncaught.__cause__ or uncaught.__context__
        if has_fault or any(getattr(error, _MARK, None) == id(self._token) for error in chain):
            announce_postmortem(waiting[0][0].path)
        else:
            for folder, path in waiting:
                discard(folder, path)

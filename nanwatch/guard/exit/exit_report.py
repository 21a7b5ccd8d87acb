"""Keeps what a watch leaves after an exception until the process exits. Only then is it known that nobody caught it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...framework.observers import unobserved
from ...report.notices import suppress_internal_errors, tell
from ...report.postmortem import BATCH_SUFFIX
from ...report.postmortem_console import announce_postmortem
from ...storage.archive import write_archive
from ...storage.folder import RunFolder
from .files import discard
from .rescues import Rescues
from .tracebacks import chain_of, is_interactive

_MARK = "_nanwatch_post_mortem"  # an attribute of the exception


@dataclass
class EndedWatch:
    """What is left of one watch that an exception has ended."""

    folder: RunFolder
    journal: Path
    is_crash: bool  # and not a stop, whose report has been printed
    has_new_fault: bool  # one that the crash brought to light
    has_faults: bool
    batch: dict[str, np.ndarray] = field(default_factory=dict)


class ExitReport:
    """The watches that the latest exception has ended."""

    def __init__(self, rescues: Rescues) -> None:
        self._rescues = rescues
        self._watches: list[EndedWatch] = []
        self._token = object()  # its id marks that exception
        self._pid = os.getpid()

    def add(self, watch: EndedWatch, error: BaseException) -> None:
        if not self._is_marked(error):
            self.conclude(None)  # the program has gone on since the earlier exception
            self._token = object()
            with contextlib.suppress(AttributeError):
                setattr(error, _MARK, id(self._token))
        self._watches.append(watch)
        self._pid = os.getpid()
        if watch.has_new_fault and is_interactive():
            self.conclude(None)

    def conclude(self, uncaught: BaseException | None) -> None:
        """Print the post-mortem and name the rescue, or else remove the journals.

        At exit this comes after Python has printed the user's traceback.
        """
        watches = self._watches
        self._watches = []
        if not watches or self._pid != os.getpid():
            return
        is_fatal = any(map(self._is_marked, chain_of(uncaught)))
        rescue_lines = []
        if is_fatal:
            with suppress_internal_errors("rescue"), unobserved():
                rescue_lines = self._rescues.publish(uncaught, [watch.journal for watch in watches])
            for watch in watches:
                _write_batch(watch)
        is_shown = any(watch.has_new_fault or (is_fatal and watch.is_crash) for watch in watches)
        if is_shown:
            announce_postmortem(watches[0].folder.path, is_own=True)
        for line in rescue_lines:
            tell(line)
        for watch in watches:
            if not (is_fatal or is_shown or watch.has_faults):
                discard(watch.folder, watch.journal)

    def _is_marked(self, error: BaseException) -> bool:
        return getattr(error, _MARK, None) == id(self._token)


def _write_batch(watch: EndedWatch) -> None:
    if watch.batch:
        with contextlib.suppress(OSError):
            write_archive(watch.journal.with_suffix(BATCH_SUFFIX), watch.batch.items())

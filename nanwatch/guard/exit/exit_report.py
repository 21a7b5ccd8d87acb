"""A watch that ends in an exception cannot know whether someone will catch it, so what it leaves waits for exit."""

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
from .crash import is_interactive
from .files import discard
from .rescues import Rescues, chain_of

_MARK = "_nanwatch_post_mortem"


@dataclass
class Ending:
    """Of one watch."""

    folder: RunFolder
    journal: Path
    is_crash: bool  # and not a stop, whose report has been printed
    has_new_fault: bool  # one that the crash brought to light
    has_faults: bool
    batch: dict[str, np.ndarray] = field(default_factory=dict)


class Endings:
    """Holds those of the latest exception."""

    def __init__(self, rescues: Rescues) -> None:
        self._rescues = rescues
        self._waiting: list[Ending] = []
        self._token = object()
        self._pid = os.getpid()

    def keep(self, ending: Ending, error: BaseException) -> None:
        if getattr(error, _MARK, None) != id(self._token):
            self.conclude(None)
            self._token = object()
            with contextlib.suppress(AttributeError):
                setattr(error, _MARK, id(self._token))
        self._waiting.append(ending)
        self._pid = os.getpid()
        if ending.has_new_fault and is_interactive():
            self.conclude(None)

    def conclude(self, uncaught: BaseException | None) -> None:
        """At exit this comes after Python has printed the user's traceback."""
        waiting, self._waiting = self._waiting, []
        if not waiting or self._pid != os.getpid():
            return
        is_fatal = any(getattr(error, _MARK, None) == id(self._token) for error in chain_of(uncaught))
        lines = []
        if is_fatal:
            with suppress_internal_errors("rescue"), unobserved():
                lines = self._rescues.publish(uncaught, [ending.journal for ending in waiting])
        for ending in waiting:
            if is_fatal and ending.batch:
                with contextlib.suppress(OSError):
                    write_archive(ending.journal.with_suffix(BATCH_SUFFIX), ending.batch.items())
        is_shown = any(ending.has_new_fault or (is_fatal and ending.is_crash) for ending in waiting)
        if is_shown:
            announce_postmortem(waiting[0].folder.path, is_own=True)
        for line in lines:
            tell(line)
        for ending in waiting:
            if not (is_fatal or is_shown or ending.has_faults):
                discard(ending.folder, ending.journal)

"""Remembers when a model's checkpoints were saved, so that a report can name one from before a blow-up."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, NamedTuple

from ...storage.checkpoints.copies import counterpart, name_of

_MAX_KEPT = 1000


class _Checkpoint(NamedTuple):
    tick: int  # the process's count of backward calls at the save
    file: str


class Checkpoints:
    """The clean checkpoints of one model, the oldest first. Each goes by what the toolkit's resume option takes."""

    def __init__(self) -> None:
        self._saved: dict[str, _Checkpoint] = {}

    def add(self, name: str, file: str, tick: int) -> None:
        """Note a save. It replaces an earlier one of the same name, as its file does."""
        self._saved.pop(name, None)
        self._saved[name] = _Checkpoint(tick, file)
        if len(self._saved) > _MAX_KEPT:
            del self._saved[next(iter(self._saved))]

    def replace(self, file: str, copy: str | None, name_for: Callable[[str], str]) -> None:
        """Note that a poisoned save replaces a file. Its checkpoint lives on in the copy, if there is one."""
        saved = {}
        for name, checkpoint in self._saved.items():
            if name_of(Path(checkpoint.file)) != name_of(Path(file)):
                saved[name] = checkpoint
            elif copy is not None:
                copied_file = str(counterpart(Path(checkpoint.file), Path(file), Path(copy)))
                saved[name_for(copied_file)] = checkpoint._replace(file=copied_file)
        self._saved = saved

    def newest(self) -> str | None:
        return next(reversed(self._saved), None)

    def newest_up_to(self, tick: int) -> str | None:
        """Return the newest one that was saved before the step with this tick, and that still exists."""
        for name, checkpoint in reversed(self._saved.items()):
            if checkpoint.tick <= tick and os.path.exists(checkpoint.file):
                return name
        return None

    def forget_after(self, tick: int) -> None:
        self._saved = {name: checkpoint for name, checkpoint in self._saved.items() if checkpoint.tick <= tick}

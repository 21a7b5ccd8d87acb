"""Keeps the clean checkpoint that a poisoned save would replace, when the policy lets that save go ahead."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ...errors import brief
from ...messages import say
from ...report.notices import warn
from ...report.wording import short_path
from ...storage.checkpoints import copies


class CleanCopies:
    """Knows which checkpoints of a process have been dealt with since they were last saved clean."""

    def __init__(self) -> None:
        self._poisoned: set[Path] = set()  # by `copies.name_of`
        self._last_clean: tuple[Path, os.stat_result] | None = None  # the newest file of weights

    def note_clean_save(self, path: str) -> None:
        """Note that clean weights are about to be saved."""
        self._poisoned.discard(copies.name_of(Path(path)))

    def note_written(self, path: str) -> None:
        """Note that clean weights have been written, so that the file can be found again if it is renamed."""
        with contextlib.suppress(OSError):  # `paddle.async_save` may not have made the file yet
            self._last_clean = (Path(path), os.stat(path))

    def keep_before_saving(self, path: str) -> dict[str, str | None]:
        """Copy what a poisoned save to `path` puts at risk. Return the copy of each such file, or None for no copy."""
        at_risk = [Path(path)]
        renamed = self._renamed_checkpoint()
        if renamed is not None:
            at_risk.append(renamed)
        kept = {}
        for file in at_risk:
            # The second file of a poisoned checkpoint finds the first one replaced already.
            if copies.name_of(file) not in self._poisoned:
                self._poisoned.add(copies.name_of(file))
                kept[str(file)] = _keep(file)
        return kept

    def _renamed_checkpoint(self) -> Path | None:
        """Find the last clean weights of a program that saves to a temporary name, and then renames the file."""
        if self._last_clean is None:
            return None
        file, status = self._last_clean
        self._last_clean = None
        found = copies.find_moved(file, status)
        if found is None or found == file:
            return None
        self._poisoned.discard(copies.name_of(found))
        return found


def _keep(file: Path) -> str | None:
    try:
        copy = copies.copy_if_clean(file)
    except OSError as error:
        warn(say("warning.not_kept", path=short_path(str(file)), error=brief(error)))
        return None
    if copy is None:
        return None
    warn(say("warning.kept_checkpoint", path=short_path(str(file)), copy=short_path(str(copy))))
    return str(copy)

"""Remembers when a model's checkpoints were saved, so that a report can name one from before a blow-up."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from ...storage.checkpoints.copies import counterpart, name_of

_MAX_KEPT = 1000

NameFor = Callable[[str], str]  # takes a checkpoint's file, and returns what the toolkit's resume option takes


class _Identity(NamedTuple):
    """What a file keeps when it is renamed."""

    inode: int
    size: int
    modified_at: int


class _Checkpoint(NamedTuple):
    tick: int  # the process's count of backward calls at the save
    file: str
    identity: _Identity | None
    name_for: NameFor


class Checkpoints:
    """The clean checkpoints of one model, the oldest first. Each goes by what the toolkit's resume option takes."""

    def __init__(self) -> None:
        self._saved: dict[str, _Checkpoint] = {}

    def add(self, file: str, name_for: NameFor, tick: int) -> None:
        """Note a save. It replaces an earlier one of the same name, as its file does."""
        self._follow_renames()
        self._append(_Checkpoint(tick, file, _identity_of(file), name_for))
        if len(self._saved) > _MAX_KEPT:
            del self._saved[next(iter(self._saved))]

    def replace(self, file: str, copy: str | None) -> None:
        """Note that a poisoned save replaces a file. Its checkpoint lives on in the copy, if there is one."""
        for checkpoint in self._take_all():
            if name_of(Path(checkpoint.file)) != name_of(Path(file)):
                self._append(checkpoint)
            elif copy is not None:
                copied_file = str(counterpart(Path(checkpoint.file), Path(file), Path(copy)))
                self._append(checkpoint._replace(file=copied_file, identity=_identity_of(copied_file)))

    def newest(self) -> str | None:
        """Return the newest one that still exists."""
        self._follow_renames()
        return next(reversed(self._saved), None)

    def newest_up_to(self, tick: int) -> str | None:
        """Return the newest one that was saved before the step with this tick, and that still exists."""
        self._follow_renames()
        for name, checkpoint in reversed(self._saved.items()):
            if checkpoint.tick <= tick:
                return name
        return None

    def forget_after(self, tick: int) -> None:
        self._saved = {name: checkpoint for name, checkpoint in self._saved.items() if checkpoint.tick <= tick}

    def _append(self, checkpoint: _Checkpoint) -> None:
        name = checkpoint.name_for(checkpoint.file)
        self._saved.pop(name, None)
        self._saved[name] = checkpoint

    def _take_all(self) -> list[_Checkpoint]:
        taken = list(self._saved.values())
        self._saved = {}
        return taken

    def _follow_renames(self) -> None:
        """Give each checkpoint the name that its file has now, and forget those whose files are gone or replaced."""
        for checkpoint in self._take_all():
            file = _present_name(checkpoint)
            if file is not None:
                self._append(checkpoint._replace(file=file))


def _present_name(checkpoint: _Checkpoint) -> str | None:
    """Find a checkpoint's file. Many programs save under a temporary name, and then rename the file or its folder."""
    if os.path.isdir(checkpoint.file):
        return checkpoint.file
    if checkpoint.identity is None:
        return None
    present = _identity_of(checkpoint.file)
    if present == checkpoint.identity:
        return checkpoint.file
    if present is not None and present.inode == checkpoint.identity.inode:  # it has been overwritten
        return None
    with contextlib.suppress(OSError):
        for candidate in _names_near(Path(checkpoint.file)):
            if _identity_of(candidate) == checkpoint.identity:
                return str(candidate)
    return None


def _names_near(file: Path) -> Iterator[Path]:
    """Yield the files of its folder and of the folder above, and its name in each folder beside its own."""
    if file.parent.is_dir():
        yield from _entries_of(file.parent)
    for entry in _entries_of(file.parent.parent):
        yield entry
        yield entry / file.name


def _entries_of(folder: Path) -> list[Path]:
    """List a folder without its links. A link such as `latest` will soon lead to another checkpoint."""
    return [entry for entry in folder.iterdir() if not entry.is_symlink()]


def _identity_of(file: str | Path) -> _Identity | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return _Identity(status.st_ino, status.st_size, status.st_mtime_ns)

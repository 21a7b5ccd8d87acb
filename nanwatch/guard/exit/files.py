"""The files of this process's watches: made at attach, and removed again if all went well."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ...messages import say
from ...report.notices import warn
from ...storage.folder import RunFolder, notify
from ...storage.journal import Journal
from ...storage.ledger import Ledger, Line
from .signals import StackFile


class Files:
    """Opens and closes the journals, and the one stack file that they share."""

    def __init__(self) -> None:
        self._folders: dict[Path, RunFolder] = {}
        self._journals: dict[Journal, tuple[RunFolder, Path]] = {}
        self._ledgers: dict[Path, Ledger] = {}
        self._stack: StackFile | None = None
        self._complained = False
        self._shared_notes: dict[str, str] = {}

    def folder(self, out_dir: Path) -> RunFolder:
        if out_dir not in self._folders:
            self._folders[out_dir] = RunFolder(out_dir)
        return self._folders[out_dir]

    def complain(self, out_dir: Path, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            warn(say("cannot_write", folder=out_dir, error=error.strerror or error))

    def list_fault(self, out_dir: Path, line: Line) -> Path | None:
        """Returns the list's file."""
        ledger = self._ledgers.setdefault(out_dir, Ledger(self.folder(out_dir)))
        try:
            ledger.add(line)
        except OSError as error:
            self.complain(out_dir, error)
        return ledger.path

    def note_in_all(self, **fields: str) -> None:
        """Set fields of each journal's note, also in later ones: a loader runs ahead of the first automatic watch."""
        self._shared_notes.update(fields)
        for journal in list(self._journals):
            self._save_note(journal)

    def _save_note(self, journal: Journal) -> None:
        for name, value in self._shared_notes.items():
            setattr(journal.note, name, value)
        journal.save_note()

    def open(self, journal: Journal, out_dir: Path) -> None:
        notify("watch")
        folder, path = self.folder(out_dir), None
        try:
            path, file = folder.create(".journal")
            journal.move_to(file)
            self._stack = self._stack or StackFile(folder)
        except OSError as error:
            self.complain(out_dir, error)
            journal.leave_file()
            discard(folder, path)
            return
        self._journals[journal] = (folder, path)
        journal.note.stack_file, journal.note.sees_crashes = self._stack.path.name, self._stack.sees_crashes
        self._save_note(journal)
        notify("journal", str(path))

    def close(self, journal: Journal) -> tuple[RunFolder, Path] | None:
        """Returns where the journal is, for the caller to keep or discard."""
        journal.leave_file()
        place = self._journals.pop(journal, None)
        if self._stack and not self._journals:
            self._stack.release()
            discard(self._stack.folder, self._stack.path)
            self._stack = None
        return place

    def abandon(self) -> None:
        """In a forked child: the files are the parent's."""
        for journal in self._journals:
            journal.leave_file()
        if self._stack:
            self._stack.release()
        self._journals, self._stack = {}, None


def discard(folder: RunFolder, path: Path | None) -> None:
    if path is not None:
        with contextlib.suppress(OSError):
            path.unlink()
    folder.tidy()

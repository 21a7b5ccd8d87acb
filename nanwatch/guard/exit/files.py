"""Makes the files of this process's watches at attach, and removes them again if all went well."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from ...messages import say
from ...report.notices import warn
from ...storage.fault_list import FaultList, ListedFault
from ...storage.folder import RunFolder, notify
from ...storage.journal import Journal
from .signals import StackFile


class JournalFile(NamedTuple):
    folder: RunFolder
    path: Path


class Files:
    """The journals of a session, the one stack file that they share, and the lists of faults."""

    def __init__(self) -> None:
        self._folders: dict[Path, RunFolder] = {}
        self._journals: dict[Journal, JournalFile] = {}
        self._fault_lists: dict[Path, FaultList] = {}
        self._stack: StackFile | None = None
        self._has_complained = False
        self._shared_notes: dict[str, str] = {}

    def folder(self, out_dir: Path) -> RunFolder:
        if out_dir not in self._folders:
            self._folders[out_dir] = RunFolder(out_dir)
        return self._folders[out_dir]

    def complain(self, out_dir: Path, error: OSError) -> None:
        """Warn, once, that the folder cannot be written."""
        if not self._has_complained:
            self._has_complained = True
            warn(say("cannot_write_folder", folder=out_dir, error=error.strerror or error))

    def list_fault(self, out_dir: Path, line: ListedFault) -> Path | None:
        """Add a line to the list of faults, and return the path of that list."""
        fault_list = self._fault_lists.setdefault(out_dir, FaultList(self.folder(out_dir)))
        try:
            fault_list.add(line)
        except OSError as error:
            self.complain(out_dir, error)
        return fault_list.path

    def note_in_all(self, **fields: str) -> None:
        """Set fields of each journal's note, also in later ones: a loader runs ahead of the first automatic watch."""
        self._shared_notes.update(fields)
        for journal in list(self._journals):
            journal.update_note(**fields)

    def open(self, journal: Journal, out_dir: Path) -> None:
        """Give the journal a file. If that cannot be done, warn, and leave it in memory."""
        notify("watch")
        folder = self.folder(out_dir)
        path = None
        try:
            path, file = folder.create(".journal")
            journal.move_to(file)
            if self._stack is None:
                self._stack = StackFile(folder)
        except OSError as error:
            self.complain(out_dir, error)
            journal.leave_file()
            discard(folder, path)
            return
        self._journals[journal] = JournalFile(folder, path)
        stack = self._stack
        journal.update_note(stack_file=stack.path.name, sees_crashes=stack.sees_crashes, **self._shared_notes)
        notify("journal", str(path))

    def close(self, journal: Journal) -> JournalFile | None:
        """Close a journal. Return its file, for the caller to keep or discard."""
        journal.leave_file()
        file = self._journals.pop(journal, None)
        if self._stack is not None and not self._journals:
            self._stack.release()
            discard(self._stack.folder, self._stack.path)
            self._stack = None
        return file

    def abandon(self) -> None:
        """Let go of the files and leave them as they are. In a forked child, they are the parent's."""
        for journal in self._journals:
            journal.leave_file()
        if self._stack is not None:
            self._stack.release()
        self._journals = {}
        self._stack = None


def discard(folder: RunFolder, path: Path | None) -> None:
    """Remove a file, and its folder too if that is then empty."""
    if path is not None:
        with contextlib.suppress(OSError):
            path.unlink()
    folder.tidy()

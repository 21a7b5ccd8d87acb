"""The files of this process's watches: made at attach, and removed again if all went well."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..errors import warn
from ..report.folder import NOTIFY_VARIABLE, RunFolder
from ..report.journal import Journal
from .signals import StackFile


class Files:
    def __init__(self) -> None:
        self._folders: dict[Path, RunFolder] = {}
        self._journals: dict[Journal, tuple[RunFolder, Path]] = {}
        self._stack: StackFile | None = None
        self._complained = False

    def folder(self, out_dir: Path) -> RunFolder:
        if out_dir not in self._folders:
            self._folders[out_dir] = RunFolder(out_dir)
        return self._folders[out_dir]

    def complain(self, out_dir: Path, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            warn(
                f"cannot write to {out_dir} ({error.strerror or error}). The watch goes on, without journal or bundles."
            )

    def open(self, journal: Journal, out_dir: Path) -> None:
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
        journal.save_note()
        if os.environ.get(NOTIFY_VARIABLE):
            with contextlib.suppress(OSError), open(os.environ[NOTIFY_VARIABLE], "ab") as notify:
                notify.write(b"%d %s\0" % (os.getpid(), os.fsencode(path)))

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

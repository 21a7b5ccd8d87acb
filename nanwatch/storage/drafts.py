"""Writes files that have no name until they are wanted, so that no death of the process leaves half of one."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence

from .folder import create_private

_PIECE_BYTES = 4 << 20
_POLL_SECONDS = 0.05


class Draft:
    """Holds an open file that may get the name `path` later. If it has none when it is closed, it is gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = _open_unnamed(path.parent)

    def close(self) -> None:
        """Close the file. On a full disk the rest of its buffer cannot be written, and that error is ignored."""
        with contextlib.suppress(OSError):
            self.file.close()

    def publish(self) -> None:
        """Give the file its name."""
        descriptor = self.file.fileno()
        try:
            # Python follows the link in /proc only if it is given a `src_dir_fd`, which an absolute path then ignores.
            os.link(f"/proc/self/fd/{descriptor}", self.path, src_dir_fd=descriptor)
        except FileExistsError:
            raise
        except (OSError, NotImplementedError):
            self._publish_by_copy()
        os.utime(self.path)

    def _publish_by_copy(self) -> None:
        """Move the bytes into a named file. It starts at the end and cuts the draft short, so it needs no more disk."""
        part = self.path.with_name(f"{self.path.name}.part")
        copy = create_private(part)
        try:
            with copy:
                size = self.file.seek(0, os.SEEK_END)
                for start in reversed(range(0, size, _PIECE_BYTES)):
                    self.file.seek(start)
                    piece = self.file.read()
                    self.file.truncate(start)
                    copy.seek(start)
                    copy.write(piece)
                copy.flush()
                os.fsync(copy.fileno())
            part.replace(self.path)
        finally:
            part.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> BinaryIO:
    """Open a file with no name. Only Linux can name it later without a copy, and not on every file system."""
    if hasattr(os, "O_TMPFILE"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
            return os.fdopen(descriptor, "r+b")
    return tempfile.TemporaryFile(dir=folder)


def publish_all(drafts: Sequence[Draft]) -> None:
    """Give every draft its name, in order, or none of them."""
    for draft in drafts:
        os.fsync(draft.file.fileno())
    with _signals_deferred(), contextlib.ExitStack() as undo:
        for draft in drafts:
            draft.publish()
            undo.callback(draft.path.unlink)
        undo.pop_all()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM only after the block."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other can set a handler
    try:
        with contextlib.ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if handler is not None and is_main_thread:
                    signal.signal(number, lambda number, frame: received.append(number))
                    restore.callback(signal.signal, number, handler)
            yield
    finally:
        for received_number in received:
            signal.raise_signal(received_number)


class FolderLock:
    """Lets one process at a time work in a folder. It needs no file, and ends with the process that holds it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def acquire(self, seconds: float = 0.0) -> bool:
        """Take the lock. Return False if another process holds it for longer than `seconds`.

        On a system that has no such locks, every process gets it.
        """
        deadline = time.monotonic() + seconds
        while not self._try_to_lock():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _try_to_lock(self) -> bool:
        """Try once to take the lock. Return False only if another process holds it."""
        if sys.platform == "win32":
            return True
        import fcntl

        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._folder, os.O_RDONLY)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # this folder cannot be locked
        return True

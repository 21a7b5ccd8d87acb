"""Keeps a rank from ending the job while another rank is still reporting or saving.

A launcher kills all ranks as soon as one has failed. So the ranks wait for each other at two points: before they raise
a stop that they share, and at exit, where they write their rescue checkpoints. They wait in the job's store and not in
a collective, so each wait has a time limit. A healthy run never waits here.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable, Iterator, NamedTuple

from ...framework import distributed

_ARRIVAL_TIMEOUT = 60.0  # seconds for another rank to print its report, or to reach its exit
_WRITE_TIMEOUT = 600.0  # seconds for another rank to write its rescue checkpoint
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
_WRITERS = "nanwatch/exit/writers"  # counts the ranks that are writing a rescue checkpoint now


class SharedStop(NamedTuple):
    """A stop that several ranks raise together."""

    name: str  # the same on all of them, and never used before
    ranks: int  # how many they are


class Barriers:
    """Holds the two waits. They belong to the process, since a watch may have ended long before the exit."""

    def __init__(self) -> None:
        self._store: Any = None
        self._pid: int | None = None
        self._stop: SharedStop | None = None

    def join_job(self) -> None:
        """Note that this process is a rank of a job. A child that it forks is not."""
        self._store = distributed.store()
        self._pid = os.getpid()

    def wait_until_published(self, stop: SharedStop) -> None:
        """Say that this rank has published the stop, and wait until all ranks have."""
        self._stop = stop
        key = f"nanwatch/stop/{stop.name}/published"
        self._add(key, 1)
        self._wait(key, lambda count: count >= stop.ranks, _ARRIVAL_TIMEOUT)

    def forget_stop(self) -> None:
        """Note that the ranks have gone on training, so no earlier stop is about to end them."""
        self._stop = None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the ranks that have failed from exiting during this block."""
        if self._pid != os.getpid():
            yield
            return
        self._add(_WRITERS, 1)
        try:
            yield
        finally:
            self._add(_WRITERS, -1)

    @contextlib.contextmanager
    def writing_at_exit(self, has_failed: bool) -> Iterator[None]:
        """Keep the other ranks from exiting during this block, and then wait for those that still write.

        After a shared stop, wait also for those that have not reached their exit yet. A rank that has caught the stop
        waits too, since it may be exiting with a failure of its own.
        """
        stop = self._stop
        self._stop = None
        if self._pid != os.getpid() or (stop is None and not has_failed):
            yield
            return
        with self.writing():
            if stop is not None:
                self._add(_exit_key(stop), 1)
            yield
        if stop is not None:
            self._wait(_exit_key(stop), lambda count: count >= stop.ranks, _ARRIVAL_TIMEOUT)
        self._wait(_WRITERS, lambda count: count == 0, _WRITE_TIMEOUT)

    def _add(self, key: str, amount: int) -> int | None:
        """Add to a counter and return its value, or None if the rank that holds the store has ended."""
        try:
            return self._store.add(key, amount)
        except (RuntimeError, ValueError, OSError):
            return None

    def _wait(self, key: str, is_reached: Callable[[int], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        pause = _FIRST_PAUSE
        while time.monotonic() < deadline:
            count = self._add(key, 0)
            if count is None or is_reached(count):
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _exit_key(stop: SharedStop) -> str:
    return f"nanwatch/stop/{stop.name}/exiting"


barriers = Barriers()

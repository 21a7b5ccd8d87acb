"""The handle that `attach` returns."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Callable

from .errors import NonFiniteError
from .fault import Fault
from .options import Options


class Counter:
    """Counts the backward calls of a process."""

    count = 0


class Watch:
    """A model under watch. Use it as a context manager, or call `detach`; either is optional."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.faults: list[Fault] = []
        self._counter, self._offset = Counter(), 0
        self._closers: list[Callable[[BaseException | None], None]] = []
        self._settlers: list[Callable[[], None]] = []  # each raises if the last update went wrong

    @property
    def step(self) -> int:
        """The number of the step now running: how many backward calls have ended."""
        return self._counter.count + self._offset

    @step.setter
    def step(self, number: int) -> None:
        self._offset = number - self._counter.count

    def count_with(self, counter: Counter | None) -> None:
        """Go on from the present step with this counter, or stand still."""
        step, self._counter = self.step, counter or Counter()
        self.step = step

    def on_detach(
        self, closer: Callable[[BaseException | None], None], settle: Callable[[], None] | None = None
    ) -> None:
        """Have `closer` called at detach, with the exception that ended the watch, if one did."""
        self._closers.append(closer)
        self._settlers += [settle] if settle else []

    def detach(self) -> None:
        """Stop watching, and leave Paddle as it was found. Raises if the very last update went wrong."""
        __tracebackhide__ = True
        error = sys.exc_info()[1]
        try:
            # From here an `except` block looks like a `finally` block, so the watch is settled in both.
            for settle in () if isinstance(error, NonFiniteError) else self._settlers:
                settle()
        finally:
            self.end(None if isinstance(error, StopIteration) else error)

    def end(self, error: BaseException | None) -> None:
        """Like `detach`, for a run that ended in `error`. Nothing is raised over that."""
        __tracebackhide__ = True
        self._settlers = []
        if self._closers:
            closer = self._closers.pop()
            try:
                closer(error)
            finally:
                self.end(error)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        __tracebackhide__ = True
        self.end(error)

    def __repr__(self) -> str:
        state = "on" if self._closers else "detached"
        return f"<nanwatch.Watch {state}, level={self.options.level!r}, step={self.step}, {len(self.faults)} faults>"

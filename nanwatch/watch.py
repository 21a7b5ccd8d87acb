"""Defines the handle that `attach` returns."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Callable

from .errors import NonFiniteError
from .fault import Fault
from .options import Options

Closer = Callable[["BaseException | None"], None]


class StepCounter:
    """Counts the backward calls of a process."""

    def __init__(self) -> None:
        self.count = 0

    def advance(self) -> None:
        self.count += 1


class Watch:
    """A model under watch. Use it as a context manager, or call `detach`; either is optional."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.faults: list[Fault] = []
        self._counter = StepCounter()
        self._offset = 0
        self._closers: list[Closer] = []
        self._settlers: list[Callable[[], None]] = []

    @property
    def step(self) -> int:
        """The number of the step now running: how many backward calls have ended."""
        return self._counter.count + self._offset

    @step.setter
    def step(self, number: int) -> None:
        self._offset = number - self._counter.count

    def count_with(self, counter: StepCounter | None) -> None:
        """Go on from the present step with this counter. With None, stand still."""
        step = self.step
        self._counter = counter or StepCounter()
        self.step = step

    def add_fault(self, fault: Fault, replaces_last: bool) -> None:
        if replaces_last and self.faults:
            self.faults.pop()
        self.faults.append(fault)

    def on_detach(self, closer: Closer, settle: Callable[[], None] | None = None) -> None:
        """Have `closer` called when the watch ends, with the exception that ended it, if one did.

        `detach` calls `settle` before that. It raises if the last update went wrong.
        """
        self._closers.append(closer)
        if settle is not None:
            self._settlers.append(settle)

    def detach(self) -> None:
        """Stop watching, and leave Paddle as it was found. Raise if the very last update went wrong."""
        __tracebackhide__ = True
        error = sys.exc_info()[1]
        if isinstance(error, StopIteration):
            error = None
        try:
            # From here an `except` block looks like a `finally` block, so the watch is settled in both.
            if not isinstance(error, NonFiniteError):
                for settle in self._settlers:
                    settle()
        finally:
            self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Stop watching a run that has ended, in `error` if that is given. Nothing is raised over such an error."""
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

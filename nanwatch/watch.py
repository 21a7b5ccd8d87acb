"""The handle that `attach` returns."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Callable

from .fault import Fault
from .options import Options


class Watch:
    """A model under watch. Use it as a context manager, or call `detach`; either is optional."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.faults: list[Fault] = []
        self.step = 0  # the number of the step now running: how many backward calls have ended
        self._closers: list[Callable[[BaseException | None], None]] = []

    def on_detach(self, closer: Callable[[BaseException | None], None]) -> None:
        """Have `closer` called at detach, with the exception that ended the watch, if one did."""
        self._closers.append(closer)

    def detach(self) -> None:
        """Stop watching, and leave Paddle as it was found. Raises if the very last update went wrong."""
        __tracebackhide__ = True
        self.end(sys.exc_info()[1])

    def end(self, error: BaseException | None) -> None:
        """Like `detach`, for a run that ended in `error`. Nothing is raised over that."""
        __tracebackhide__ = True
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

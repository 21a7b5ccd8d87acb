"""How nanwatch speaks from inside a run: warnings, and its own failures."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import time
import warnings
from types import TracebackType
from typing import Any, Callable

from ..core import switches
from ..core.interruptions import is_interruption
from ..core.sites import user_site
from ..errors import NanWatchWarning, NonFiniteError, brief
from ..messages import say
from .wording import inert, shown

logger = logging.getLogger("nanwatch")
_lock = threading.RLock()
_PRINTED = "is_printed_by_nanwatch"
_ALWAYS_TOLD, _QUIET_SECONDS = 5, 60.0
reported_errors: set[tuple[str, type]] = set()  # each is told once, or one that came in every step would drown the log


def warn(message: str, is_printed: bool = True) -> None:
    """Issue a NanWatchWarning, and tell the user whatever the filters say: some toolkits turn all warnings off.

    A filter that turns warnings into errors must not make nanwatch end a healthy run.
    """
    site = user_site()
    file, line = (site.file, site.line) if site else ("nanwatch", 0)
    with _lock, contextlib.suppress(NanWatchWarning):
        usual = warnings.formatwarning
        warnings.formatwarning = functools.partial(_unless_ours, usual)
        try:
            warnings.warn_explicit(f"nanwatch: {message}", NanWatchWarning, file, line)
        finally:
            warnings.formatwarning = usual
    tell(message, is_printed=is_printed)


def _unless_ours(usual: Callable[..., str], message: Any, category: type, *args: Any, **kwargs: Any) -> str:
    return "" if category is NanWatchWarning else usual(message, category, *args, **kwargs)


def tell(message: str, level: int = logging.WARNING, is_printed: bool = True) -> None:
    """One line for stderr, in the reader's language, and for the logger."""
    log(level, inert(message))
    if is_printed and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"nanwatch: {shown(message)}", file=sys.stderr, flush=True)


def log(level: int, text: str) -> None:
    """For what nanwatch prints itself, so a handler that writes to stderr is kept from printing it again."""
    chain: logging.Logger | None = logger
    while chain is not None:
        for handler in chain.handlers:
            if getattr(handler, "stream", None) in (sys.stderr, sys.__stderr__):
                handler.addFilter(_is_news)
        chain = chain.parent if chain.propagate else None
    if logger.hasHandlers():
        logger.log(level, "%s", text, extra={_PRINTED: True})


def _is_news(record: logging.LogRecord) -> bool:
    return not hasattr(record, _PRINTED)


class Throttle:
    """Lets through the first few events, then ever fewer, and one after every quiet spell."""

    def __init__(self) -> None:
        self._count, self._last_at = 0, time.monotonic()

    def admits(self) -> bool:
        self._count += 1
        is_power_of_two = self._count & (self._count - 1) == 0
        if self._count > _ALWAYS_TOLD and not is_power_of_two and time.monotonic() < self._last_at + _QUIET_SECONDS:
            return False
        self._last_at = time.monotonic()
        return True


def report_internal_error(part: str, error: BaseException) -> None:
    """Log a failure in a part of nanwatch, so that the caller can go on without that part.

    An exception of the program's that only passed through that part, as a signal handler's does, is raised again.
    """
    if is_interruption(error) or switches.is_set("NANWATCH_DEBUG"):
        raise error
    if (part, type(error)) not in reported_errors:
        reported_errors.add((part, type(error)))
        logger.error("nanwatch failed in its %s", part, exc_info=error)
        warn(say("own_failure", part=part, error=brief(error)))


class suppress_internal_errors:
    """A block whose failure is nanwatch's own: it is logged, and the user's program goes on."""

    __slots__ = ("_part",)

    def __init__(self, part: str) -> None:
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return error is not None and _contain(self._part, error)


def _contain(part: str, error: BaseException) -> bool:
    """Whether it was nanwatch's own failure, and has been logged."""
    if isinstance(error, NonFiniteError) or is_interruption(error):
        return False
    report_internal_error(part, error)
    return True

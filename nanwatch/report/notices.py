"""Tells the user something from inside a run: a warning, a line of news, or a failure of nanwatch itself.

Each sentence goes to three places: stderr, the "nanwatch" logger and, for a warning, Python's `warnings`. The last two
often end on stderr as well. nanwatch leaves out just those routes, so that nothing is printed twice. It reads the
user's setup to find them, and never changes it.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time
import warnings
from types import TracebackType

from ..core import switches
from ..core.interruptions import is_interruption
from ..core.sites import user_site
from ..errors import NanWatchWarning, NonFiniteError, brief
from ..messages import say
from .toolkit_logs import toolkit_log_files
from .wording import escape_controls, printable

_EVENTS_ALWAYS_PRINTED = 5
_QUIET_SECONDS = 60.0

logger = logging.getLogger("nanwatch")

# The part and the type of each internal error so far. One that came in every step would otherwise flood the log.
_reported_errors: set[tuple[str, type]] = set()


def warn(message: str, is_printed: bool = True) -> None:
    """Issue a NanWatchWarning, and `tell` its message whatever the filters say: some toolkits turn all warnings off."""
    if _program_collects_warnings():
        _issue_warning(message)
    tell(message, is_printed=is_printed)


def _program_collects_warnings() -> bool:
    """Tell whether a warning would reach a hook or a list of the program's, such as that of `pytest.warns`.

    If not, Python would only print it or log it, and `tell` does both already. No public function says where a warning
    goes, so this reads private names. On a Python that lacks them the answer is yes, and no warning is lost.
    """
    hook = warnings.showwarning
    if hook is getattr(logging, "_showwarning", None):  # set by `logging.captureWarnings(True)`
        return False
    if hook is not getattr(warnings, "_showwarning_orig", None):
        return True
    # `catch_warnings(record=True)` replaces this function with the `append` of its list.
    printer = getattr(warnings, "_showwarnmsg_impl", None)
    return getattr(printer, "__module__", None) != "warnings"


def _issue_warning(message: str) -> None:
    """Issue a NanWatchWarning at the user's line. A filter that turns it into an error must not end a healthy run."""
    file = "nanwatch"
    line = 0
    site = user_site()
    if site:
        file = site.file
        line = site.line
    with contextlib.suppress(NanWatchWarning):
        warnings.warn_explicit(f"nanwatch: {message}", NanWatchWarning, file, line)


def tell(message: str, level: int = logging.WARNING, is_printed: bool = True) -> None:
    """Log one line in English, and print it on stderr in the reader's language."""
    log(level, escape_controls(message))
    if is_printed and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"nanwatch: {printable(message)}", file=sys.stderr, flush=True)


def log(level: int, text: str) -> None:
    """Log text that nanwatch prints by itself. Every handler gets it, except those that write to stderr.

    A warning or an error goes to the toolkit's own log file too.
    """
    handlers = [handler for handler in _reachable_handlers() if not _writes_to_stderr(handler)]
    if level >= logging.WARNING:
        handlers += toolkit_log_files(besides=handlers)
    if not handlers or not logger.isEnabledFor(level):
        return
    # A logger cannot leave out some of its handlers, so a temporary copy of it sends the record.
    copy = logging.Logger(logger.name)
    for log_filter in logger.filters:
        copy.addFilter(log_filter)
    for handler in handlers:
        copy.addHandler(handler)
    copy.log(level, "%s", text)


def _reachable_handlers() -> list[logging.Handler]:
    """Return the handlers of the "nanwatch" logger, and of the loggers that its records propagate to."""
    handlers = list(logger.handlers)
    current = logger
    while current.propagate and current.parent is not None:
        current = current.parent
        handlers += current.handlers
    return handlers


def _writes_to_stderr(handler: logging.Handler) -> bool:
    stream = getattr(handler, "stream", None)
    return stream is not None and stream in (sys.stderr, sys.__stderr__)


class Throttle:
    """Lets through the first few events, then the 8th, the 16th and so on, and any that comes after a quiet minute."""

    def __init__(self) -> None:
        self._count = 0
        self._last_admitted_at = time.monotonic()

    def admits(self) -> bool:
        """Count one event, and tell whether to print it."""
        self._count += 1
        now = time.monotonic()
        is_among_first = self._count <= _EVENTS_ALWAYS_PRINTED
        is_power_of_two = self._count & (self._count - 1) == 0
        has_been_quiet = now >= self._last_admitted_at + _QUIET_SECONDS
        if is_among_first or is_power_of_two or has_been_quiet:
            self._last_admitted_at = now
            return True
        return False


def report_internal_error(part: str, error: BaseException) -> None:
    """Log a failure in a part of nanwatch, so that the caller can go on without that part.

    An exception of the program's that only passed through that part, as a signal handler's does, is raised again.
    """
    if is_interruption(error) or switches.is_set("NANWATCH_DEBUG"):
        raise error
    key = (part, type(error))
    if key in _reported_errors:
        return
    _reported_errors.add(key)
    logger.error("nanwatch failed in its %s", part, exc_info=error)
    warn(say("own_failure", part=part, error=brief(error)))


def forget_reported_errors() -> None:
    """Have each internal error reported again, as is right for a new session."""
    _reported_errors.clear()


class suppress_internal_errors:
    """Runs a block of nanwatch's own work. If the block fails, the failure is logged and the user's program goes on.

    A NonFiniteError and the program's own exceptions, such as KeyboardInterrupt, pass through.
    """

    __slots__ = ("_part",)

    def __init__(self, part: str) -> None:
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None:
            return False
        if isinstance(error, NonFiniteError) or is_interruption(error):
            return False
        report_internal_error(self._part, error)
        return True

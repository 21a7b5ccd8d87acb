"""Tells whether any of the program's code has run since an exception was raised."""

from __future__ import annotations

import dis
import sys
from types import CodeType, TracebackType

from .sites import is_user_frame, stack_frames

_EXIT_CALL_BYTES = 2  # how far into its handler a `with` statement calls `__exit__`


def came_straight_here(error: BaseException) -> bool:
    """Return True if `error` has passed no `except`, `finally` or `with` of the program's on its way to the caller.

    The `with` statement that is now calling nanwatch does not count. In doubt, the answer is False.
    """
    traceback = error.__traceback__
    if traceback is None or error.__context__ is not None or not _is_caught_by_caller(traceback):
        return False
    traceback = traceback.tb_next
    while traceback is not None:
        if is_user_frame(traceback.tb_frame) and _handler_of(traceback) is not None:
            return False
        traceback = traceback.tb_next
    return True


def _is_caught_by_caller(outermost: TracebackType) -> bool:
    """Return True if the frame that holds the exception has done nothing since but call nanwatch."""
    holder = outermost.tb_frame
    callers = (frame for frame in stack_frames() if frame is holder or not _is_ours(frame.f_globals))
    if next(callers, None) is not holder:
        return False
    if _is_ours(holder.f_globals):
        return True
    handler = _handler_of(outermost)
    return handler is not None and 0 <= holder.f_lasti - handler <= _EXIT_CALL_BYTES


def _is_ours(module: dict[str, object]) -> bool:
    return str(module.get("__name__")).startswith("nanwatch.")


def _handler_of(traceback: TracebackType) -> int | None:
    """Return the offset of the code to which the exception went first in this frame, if the frame has any."""
    blocks = _blocks_in(traceback.tb_frame.f_code)
    around = [handler for start, end, handler in blocks if start <= traceback.tb_lasti < end]
    return min(around, default=None)


def _blocks_in(code: CodeType) -> list[tuple[int, int, int]]:
    """List the start, the end and the handler of each stretch of code that has a handler."""
    bytecode = dis.Bytecode(code)
    if sys.version_info >= (3, 11):
        entries = bytecode.exception_entries  # type: ignore[attr-defined]
        return [(entry.start, entry.end, entry.target) for entry in entries]
    setups = [each for each in bytecode if each.opname in ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")]
    return [(each.offset + 1, each.argval, each.argval) for each in setups]

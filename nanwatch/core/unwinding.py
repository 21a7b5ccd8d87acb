"""Tells whether any of the program's code has run since an exception was raised."""

from __future__ import annotations

import dis
import sys
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from .sites import is_user_frame, stack_frames

_EXIT_CALL_BYTES = 2  # how far into its handler a `with` statement calls `__exit__`
_SETUP_INSTRUCTIONS = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")  # before Python 3.11


class _TryBlock(NamedTuple):
    """A range of bytecode that has an exception handler. Each field is an offset."""

    start: int
    end: int
    handler: int


def came_straight_here(error: BaseException) -> bool:
    """Return True if `error` has passed no `except`, `finally` or `with` of the program's on its way to the caller.

    The `with` statement that is now calling nanwatch does not count. In doubt, the answer is False.
    """
    outermost = error.__traceback__
    if outermost is None or error.__context__ is not None:
        return False
    if not _is_caught_by_caller(outermost):
        return False
    traceback = outermost.tb_next
    while traceback is not None:
        if is_user_frame(traceback.tb_frame) and _handler_of(traceback) is not None:
            return False
        traceback = traceback.tb_next
    return True


def _is_caught_by_caller(outermost: TracebackType) -> bool:
    """Return True if the frame that caught the exception has done nothing since but call nanwatch."""
    catcher = outermost.tb_frame
    if not _calls_nanwatch_directly(catcher):
        return False
    if _is_nanwatch_frame(catcher):
        return True
    handler = _handler_of(outermost)
    if handler is None:
        return False
    return 0 <= catcher.f_lasti - handler <= _EXIT_CALL_BYTES


def _calls_nanwatch_directly(caller: FrameType) -> bool:
    """Return True if a frame is on the stack, and only nanwatch's frames lie between it and this one."""
    for frame in stack_frames():
        if frame is caller:
            return True
        if not _is_nanwatch_frame(frame):
            return False
    return False


def _is_nanwatch_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("nanwatch.")


def _handler_of(traceback: TracebackType) -> int | None:
    """Return the offset of the code to which the exception went first in this frame, if the frame has any."""
    blocks = _try_blocks_in(traceback.tb_frame.f_code)
    handlers = [block.handler for block in blocks if block.start <= traceback.tb_lasti < block.end]
    return min(handlers, default=None)


def _try_blocks_in(code: CodeType) -> list[_TryBlock]:
    bytecode = dis.Bytecode(code)
    if sys.version_info >= (3, 11):
        entries = bytecode.exception_entries  # type: ignore[attr-defined]
        return [_TryBlock(entry.start, entry.end, entry.target) for entry in entries]
    setups = [instruction for instruction in bytecode if instruction.opname in _SETUP_INSTRUCTIONS]
    return [_TryBlock(start=setup.offset + 1, end=setup.argval, handler=setup.argval) for setup in setups]

"""Reads an exception: the frames that it passed through, those that led to it, and whether it ended the program."""

from __future__ import annotations

import sys
from types import FrameType

_MAX_CHAIN = 20


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def uncaught_exception() -> BaseException | None:
    """Return, at exit, the exception that ended the program, if one did."""
    traceback = getattr(sys, "last_traceback", None)
    # A test runner sets `last_value` too, but its traceback does not reach the outermost frame.
    if traceback is None or traceback.tb_frame.f_back is not None or is_interactive():
        return None
    return getattr(sys, "last_value", None)


def frames_of(error: BaseException) -> list[FrameType]:
    """List the frames that an exception passed through, innermost first."""
    frames = []
    traceback = error.__traceback__ or getattr(sys, "last_traceback", None)
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames[::-1]


def chain_of(error: BaseException | None) -> list[BaseException]:
    """List the exception and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _MAX_CHAIN:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain

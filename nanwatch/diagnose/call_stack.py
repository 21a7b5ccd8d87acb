"""Describes the user's frames at an op, and chooses the calling line that a report shows."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import Sequence

from ..core.sites import calls_in, installed_package_of, site_at
from ..fault import Frame
from ..replay.graph import Op


def frames_of(op: Op) -> list[Frame]:
    """List the user's frames at an op, outermost first. A launcher that only starts the program is left out."""
    frames = [_frame_at(code, offset) for code, offset in reversed(calls_in(op.stack))]
    for index, frame in enumerate(frames):
        if _is_own(frame):
            return frames[index:]
    return frames


def caller_of_library(stack: Sequence[Frame]) -> Frame | None:
    """Find the user's own innermost line, if the stack ends in an installed package."""
    if not stack or _is_own(stack[-1]):
        return None
    return _innermost_own(stack)


def find_caller(op: Op, ops: Sequence[Op], running: Sequence[FrameType]) -> Frame | None:
    """Find the calling line, if the op's own line does not say which part of the program failed."""
    frames = frames_of(op)
    if not frames or not _is_own(frames[-1]):
        return _innermost_own(frames)
    code, _ = calls_in(op.stack)[0]
    if any(frame.f_code is code for frame in running):  # the op is in the training loop itself
        return None
    if code.co_name == "forward" and op.layer is not None:  # the layer's name says which call it was
        return None
    return _innermost_own(frames[: -_shared_depth(op, ops)])


def _shared_depth(op: Op, ops: Sequence[Op]) -> int:
    """Count the innermost frames that other calls of the same helper have too. It is 1 if there are no such calls."""
    calls = calls_in(op.stack)
    depths = []
    for stack in {other.stack for other in ops if other.stack[:2] == op.stack[:2]}:
        for depth, (own_call, other_call) in enumerate(zip(calls, calls_in(stack))):
            if own_call != other_call:
                depths.append(depth)
                break
    return min(depths, default=1)


def _innermost_own(frames: Sequence[Frame]) -> Frame | None:
    for frame in reversed(frames):
        if _is_own(frame):
            return frame
    return None


def _is_own(frame: Frame) -> bool:
    return installed_package_of(frame.file) is None


def _frame_at(code: CodeType, offset: int) -> Frame:
    site = site_at(code, offset)
    return Frame(site.file, site.line, code.co_name, site.source)

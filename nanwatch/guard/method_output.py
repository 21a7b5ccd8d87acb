"""Sees what a method of a model returns. `model.forward(x)` and `model.predict(x)` are no layer calls.

It uses Python's profile hook, but only from when a layer has given such a method a non-finite value until it returns.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterator

from ..capture.inventory import Inventory
from ..core.sites import stack_frames


class _Waiting(threading.local):
    hook: Callable[..., None] | None = None
    returning: FrameType | None = None


_waiting = _Waiting()


def calling_method(inventory: Inventory) -> FrameType | None:
    """Find the innermost running method of one of the model's layers."""
    for frame in stack_frames():
        code = frame.f_code
        if frame is _waiting.returning or code.co_varnames[:1] != ("self",) or code.co_name == "__call__":
            continue
        owner = frame.f_locals.get("self")
        info = inventory.layers.get(id(owner))
        if info is not None and info.ref() is owner:
            return frame
    return None


def when_it_returns(frame: FrameType, then: Callable[[FrameType, Any], None]) -> None:
    """Call `then` with the frame and its result. What that raises is raised in the method's caller.

    If a profiler is running, it keeps the hook, and `then` is never called.
    """

    def hook(running: FrameType, event: str, result: Any) -> None:
        __tracebackhide__ = True
        if running is frame and event == "return":
            stop_waiting()
            then(frame, result)

    if sys.getprofile() in (None, _waiting.hook):
        _waiting.hook = hook
        sys.setprofile(hook)


def stop_waiting() -> None:
    if _waiting.hook is None:
        return
    if sys.getprofile() is _waiting.hook:
        sys.setprofile(None)
    _waiting.hook = None


@contextlib.contextmanager
def returning_from(frame: FrameType) -> Iterator[None]:
    """Hide the frame from `calling_method`. It is still on the stack while its result is checked."""
    _waiting.returning = frame
    try:
        yield
    finally:
        _waiting.returning = None

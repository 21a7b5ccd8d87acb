"""Keeps the program's signal handlers working as they do without a watch.

Python runs a handler between any two instructions, and so also in the middle of nanwatch's code.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import signal
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

Handler = Callable[[int, Any], Any]

_SIGNALS = sorted(signal.valid_signals())
_SIGACTION_BYTES = 256  # more than any platform's `struct sigaction` takes


def is_interruption(error: BaseException) -> bool:
    """Whether an exception is Ctrl-C, an exit or a signal handler's, and not a failure of the code it cut short."""
    if not isinstance(error, Exception):
        return True
    handlers = set(map(_code_of, _python_handlers().values()))
    caller = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handlers or _was_called_as_handler(frame, caller):
            return True
        caller = frame
    return False


def _python_handlers() -> dict[int, Handler]:
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    return {number: handler for number, handler in handlers.items() if callable(handler)}


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_called_as_handler(frame: FrameType, caller: FrameType | None) -> bool:
    """Whether it was given a signal's number and its caller's frame. A handler may have uninstalled itself since."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    for number, given in zip(arguments, arguments[1:]):
        if caller is not None and given is caller and isinstance(number, int):
            return True
    return False


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Put off the program's signal handlers until the block ends. Python's own for Ctrl-C still runs at once.

    During a diagnosis the model's state is rewound, and a handler must not see that, or save it.
    """
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers in no other
        yield
        return
    with contextlib.ExitStack() as stack:
        held = []
        for number, handler in _python_handlers().items():
            if handler is not signal.default_int_handler:
                held.append(_HeldSignal(number, handler))
                stack.callback(held[-1].deliver)
        for each in held:
            stack.callback(each.release)
            each.hold()
        yield


class _HeldSignal:
    """Stands in for one handler, and remembers whether its signal came."""

    def __init__(self, number: int, handler: Handler) -> None:
        self._number = number
        self._handler = handler
        self._is_held = False
        self._has_come = False

    def hold(self) -> None:
        self._is_held = True
        _set_python_handler(self._number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_held:
            self._has_come = True
        else:  # the program has set a new handler meanwhile, which calls the one that it found
            self._handler(number, frame)

    def release(self) -> None:
        """Put the handler back first. Once it can run, it may raise at any instruction."""
        try:
            if signal.getsignal(self._number) == self._on_signal:
                _set_python_handler(self._number, self._handler)
        finally:
            self._is_held = False

    def deliver(self) -> None:
        if self._has_come:
            self._handler(self._number, sys._getframe())


def _set_python_handler(number: int, handler: Handler) -> None:
    """Change the Python handler alone. `signal.signal` also replaces the one in C, which may be faulthandler's."""
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, action, None)

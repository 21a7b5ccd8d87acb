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
    """Return whether an exception is Ctrl-C, an exit or a signal handler's, and so no failure of the code it ended."""
    if not isinstance(error, Exception):
        return True
    handler_codes = {_code_of(handler) for handler in _python_handlers().values()}
    caller = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handler_codes or _was_called_as_handler(frame, caller):
            return True
        caller = frame
    return False


def _python_handlers() -> dict[int, Handler]:
    """Return the handlers that were set from Python, by signal number."""
    handlers: dict[int, Handler] = {}
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if callable(handler):
            handlers[number] = handler
    return handlers


def _code_of(handler: Any) -> CodeType | None:
    """Return the code that a call of the handler runs first, or None if that is not Python code."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_called_as_handler(frame: FrameType, caller: FrameType | None) -> bool:
    """Return whether a frame was given a signal's number and then its caller's frame.

    This finds a handler that has uninstalled itself since.
    """
    signature = inspect.getargvalues(frame)
    arguments = [signature.locals.get(name) for name in signature.args]
    if signature.varargs is not None and isinstance(signature.locals.get(signature.varargs), tuple):
        arguments += signature.locals[signature.varargs]
    for first, second in zip(arguments, arguments[1:]):
        if caller is not None and second is caller and isinstance(first, int):
            return True
    return False


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Put off the program's signal handlers until the block ends. Python's own for Ctrl-C still runs at once.

    During a diagnosis the model's state is rewound, and a handler must not see that, or save it.
    """
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers in no other thread
        yield
        return
    # The stack unwinds in reverse, so every handler is back in place before the first signal is delivered.
    with contextlib.ExitStack() as stack:
        deferred_signals = []
        for number, handler in _python_handlers().items():
            if handler is not signal.default_int_handler:
                deferred = _DeferredSignal(number, handler)
                deferred_signals.append(deferred)
                stack.callback(deferred.deliver)
        for deferred in deferred_signals:
            stack.callback(deferred.stop_deferring)
            deferred.start_deferring()
        yield


class _DeferredSignal:
    """Takes the place of one handler, and remembers whether its signal came."""

    def __init__(self, number: int, handler: Handler) -> None:
        self._number = number
        self._handler = handler
        self._is_deferring = False
        self._has_come = False

    def start_deferring(self) -> None:
        self._is_deferring = True
        _set_python_handler(self._number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_deferring:
            self._has_come = True
        else:  # the program has set a new handler meanwhile, which calls the one that it found
            self._handler(number, frame)

    def stop_deferring(self) -> None:
        """Put the program's handler back. That comes first: once the handler can run, it may raise at any point."""
        try:
            if signal.getsignal(self._number) == self._on_signal:
                _set_python_handler(self._number, self._handler)
        finally:
            self._is_deferring = False

    def deliver(self) -> None:
        """Call the program's handler, if the signal came."""
        if self._has_come:
            self._handler(self._number, sys._getframe())


def _set_python_handler(number: int, handler: Handler) -> None:
    """Change only the Python handler. `signal.signal` also replaces the one in C, which may be faulthandler's."""
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    sigaction = ctypes.CDLL(None).sigaction
    c_handler = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, c_handler)  # reads it
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, c_handler, None)  # writes it back

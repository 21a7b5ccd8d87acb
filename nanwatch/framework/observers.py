"""Keeps a stack of observers for each thread. The one on top is told of its ops, layer calls and backward calls."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Optional

import paddle

from .. import native
from ..messages import say

Handler = Optional[Callable[..., Any]]

# An observed layer call adds frames to the stack. Calls deeper than this go unobserved, so that a recursive model needs
# only a few more frames than it does without a watch.
MAX_LAYER_DEPTH = 20


class Observer:
    """The handlers for a block of code. Any of them may be None, which lets those calls through.

    These handlers must run the call that they are given, and return its result:
        on_op(spec, args, kwargs)
        on_layer(call, layer, args, kwargs)
        on_backward(run, roots, seeds, retain_graph)

    These are only told:
        before_write(tensor): before an op writes the tensor in place, and with None before a change of stream.
        on_program(parameters): before a compiled program runs.
        on_collective(spec, args): before a collective, which `on_op` then runs.
        on_infinity(value): when an op is given Inf or -Inf as a number to write.

    `is_watching` means that the code is part of a watched step, so that its updates and loads count. `is_base` means
    that this observer serves every thread which has no other on top.
    """

    __slots__ = (
        "before_write",
        "is_base",
        "is_watching",
        "on_backward",
        "on_collective",
        "on_infinity",
        "on_layer",
        "on_op",
        "on_program",
    )

    def __init__(
        self,
        on_op: Handler = None,
        on_layer: Handler = None,
        on_backward: Handler = None,
        before_write: Handler = None,
        on_program: Handler = None,
        is_watching: bool = False,
        on_collective: Handler = None,
        on_infinity: Handler = None,
        is_base: bool = False,
    ) -> None:
        self.on_op = on_op
        self.on_layer = on_layer
        self.on_backward = on_backward
        self.before_write = before_write
        self.on_program = on_program
        self.is_watching = is_watching
        self.on_collective = on_collective
        self.on_infinity = on_infinity
        self.is_base = is_base

    def replace(self, **handlers: Any) -> Observer:
        """Return a copy with some handlers replaced, to be put on top of this one."""
        arguments = {name: getattr(self, name) for name in self.__slots__}
        arguments["is_base"] = False
        arguments.update(handlers)
        return Observer(**arguments)


SILENT = Observer()


class Current(threading.local):
    """The top of a thread's stack. While that is empty, the thread sees the class attributes."""

    observer: Observer = SILENT
    is_replay: bool = False  # user code is running a second time: no collective, update or save may happen


current = Current()


class ReplayRefused(BaseException):
    """A replay reached something that must not happen twice. User code that catches Exception cannot swallow it."""


@native.twin
class observing:
    """Puts an observer on top for a block. It is a class, since `contextlib` would cost more than the work."""

    __slots__ = ("_earlier", "_is_replay", "_observer")

    def __init__(self, observer: Observer, is_replay: bool = False) -> None:
        self._observer = observer
        self._is_replay = is_replay

    def __enter__(self) -> None:
        thread_state = current.__dict__
        self._earlier = thread_state.copy()
        thread_state["observer"] = self._observer
        if self._is_replay:
            thread_state["is_replay"] = True

    def __exit__(self, *_: object) -> None:
        thread_state = current.__dict__
        thread_state.clear()
        thread_state.update(self._earlier)


# For native/observers.c
native.share(Observer=Observer, current=current)

# `with unobserved():` hides a block from every observer.
unobserved = functools.partial(observing, SILENT)


def set_default_observer(observer: Observer) -> None:
    """Set the observer that each thread has while its stack is empty."""
    Current.observer = observer


def layer_calls_unobserved() -> observing:
    """Return a block in which layer calls go straight through, and everything else is observed as before."""
    return observing(current.observer.replace(on_layer=None))


def return_to(observer: Observer) -> None:
    """Put an observer on top again. An exception from a signal handler can keep a block from taking its own off."""
    if current.observer is observer:
        return
    if observer.is_base or observer is Current.observer:  # its watch may have ended meanwhile
        vars(current).pop("observer", None)
    else:
        current.observer = observer


def is_watched() -> bool:
    """Return whether this thread is running watched code, in dynamic-graph mode."""
    return current.observer.is_watching and paddle.in_dynamic_mode()


def refuse_in_replay(reason: str) -> None:
    """Raise ReplayRefused if this thread is in a replay. `reason` is the id of a sentence."""
    if current.is_replay:
        raise ReplayRefused(say(reason))

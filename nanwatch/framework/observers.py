"""Who is told of the ops, layer calls and backward calls of each thread: the observer on top of its stack."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Optional

from .. import native

Handler = Optional[Callable[..., Any]]

# An observed layer call adds frames to the stack. Calls deeper than this go unobserved, so that a recursive model needs
# only a few more frames than it does without a watch.
MAX_LAYER_DEPTH = 20


class Observer:
    """The handlers for a block of code. Each runs the call that it is given; None lets that call through."""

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
        on_op: Handler = None,  # (spec, args, kwargs)
        on_layer: Handler = None,  # (call, layer, args, kwargs)
        on_backward: Handler = None,  # (run, roots, seeds, retain_graph)
        before_write: Handler = None,  # (tensor), ahead of an in-place op; (None), ahead of a change of stream
        on_program: Handler = None,  # (parameters), ahead of a compiled program
        is_watching: bool = False,  # the code is part of a watched step, so its updates, loads and saves count
        on_collective: Handler = None,  # (spec, args), ahead of a collective, which `on_op` then runs
        on_infinity: Handler = None,  # (value), when an op is given Inf or -Inf as a number to write
        is_base: bool = False,  # it observes every thread that has no other on top
    ) -> None:
        self.is_base = is_base
        self.on_infinity = on_infinity
        self.on_op, self.on_layer, self.on_backward, self.on_program = on_op, on_layer, on_backward, on_program
        self.before_write, self.is_watching, self.on_collective = before_write, is_watching, on_collective

    def replace(self, **handlers: Any) -> Observer:
        return Observer(**{**{name: getattr(self, name) for name in self.__slots__}, "is_base": False, **handlers})


SILENT = Observer()


class Current(threading.local):
    """Class attributes are what a thread has while its stack is empty."""

    observer = SILENT
    is_replay = False  # user code is running a second time: no collective, update or save may happen


current = Current()


class ReplayRefused(BaseException):
    """A replay reached something that must not happen twice. User code that catches Exception cannot swallow it."""


@native.twin
class observing:
    """Puts an observer on top for a block. A class, since a generator's machinery would cost more than the work."""

    __slots__ = ("_earlier", "_is_replay", "_observer")

    def __init__(self, observer: Observer, is_replay: bool = False) -> None:
        self._observer, self._is_replay = observer, is_replay

    def __enter__(self) -> None:
        own = current.__dict__
        self._earlier = own.copy()
        own["observer"] = self._observer
        if self._is_replay:
            own["is_replay"] = True

    def __exit__(self, *_: object) -> None:
        own = current.__dict__
        own.clear()
        own.update(self._earlier)


# For native/observers.c
native.share(Observer=Observer, current=current)

unobserved = functools.partial(observing, SILENT)


def set_default_observer(observer: Observer) -> None:
    """Set the observer that each thread has while its stack is empty."""
    Current.observer = observer


def layer_calls_unobserved() -> observing:
    """Give a block in which layer calls go straight through, and everything else is observed as before."""
    return observing(current.observer.replace(on_layer=None))


def return_to(observer: Observer) -> None:
    """Put an observer on top again. An exception from a signal handler can keep a block from taking its own off."""
    if current.observer is observer:
        return
    if observer.is_base or observer is Current.observer:  # its watch may have ended meanwhile
        vars(current).pop("observer", None)
    else:
        current.observer = observer

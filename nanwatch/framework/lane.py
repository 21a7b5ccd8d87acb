"""Where each thread's intercepted ops, layer calls and backward calls go."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, Optional

Handler = Optional[Callable[..., Any]]


def plain_layer_call(call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
    __tracebackhide__ = True
    return call(layer, *args, **kwargs)


class Lane(threading.local):
    """A handler of None lets the call through. Class attributes are the defaults of threads that set nothing."""

    on_op: Handler = None  # (spec, args, kwargs)
    on_layer: Handler = None  # (call, layer, args, kwargs)
    on_backward: Handler = None  # (run, roots, seeds, retain_graph)
    before_write: Handler = None  # (), ahead of an in-place op
    replaying = False  # user code is running a second time: no collective, update or save may happen
    muted = False  # the code now running is not part of a watched step


lane = Lane()


class ReplayRefused(BaseException):
    """A replay reached something that must not happen twice. User code that catches Exception cannot swallow it."""


@contextlib.contextmanager
def routed(**handlers: Any) -> Iterator[None]:
    own = vars(lane)
    earlier = dict(own)
    own.update(handlers)
    try:
        yield
    finally:
        for name in handlers:
            if name in earlier:
                own[name] = earlier[name]
            else:
                own.pop(name, None)


def unobserved(**handlers: Any) -> contextlib.AbstractContextManager:
    """Nothing in this block is watched, except through the given handlers."""
    silent = {"on_op": None, "on_layer": None, "on_backward": None, "before_write": None, "muted": True}
    return routed(**{**silent, **handlers})

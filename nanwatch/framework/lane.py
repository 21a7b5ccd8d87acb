"""Where each thread's intercepted ops, layer calls and backward calls go."""

from __future__ import annotations

import threading
from typing import Any, Callable, ContextManager, Optional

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


class _Routed:
    """A class, since a generator's machinery would cost more than the work."""

    __slots__ = ("_earlier", "_handlers")

    def __init__(self, handlers: dict[str, Any]) -> None:
        self._handlers = handlers

    def __enter__(self) -> None:
        own = lane.__dict__
        self._earlier = own.copy()
        own.update(self._handlers)

    def __exit__(self, *_: object) -> None:
        own, earlier = lane.__dict__, self._earlier
        for name in self._handlers:
            if name in earlier:
                own[name] = earlier[name]
            else:
                own.pop(name, None)


_SILENT = {"on_op": None, "on_layer": None, "on_backward": None, "before_write": None, "muted": True}


def routed(**handlers: Any) -> ContextManager[None]:
    return _Routed(handlers)


def unobserved(**handlers: Any) -> ContextManager[None]:
    """Nothing in this block is watched, except through the given handlers."""
    return _Routed({**_SILENT, **handlers} if handlers else _SILENT)

"""The one object per process that connects Paddle to the watches. It exists while any model is watched."""

from __future__ import annotations

import functools
from typing import Any, Callable

import paddle

from ..framework import intercept
from ..framework.events import Events
from ..framework.lane import Lane, lane
from .backward import on_backward
from .files import Files
from .gradients import Accumulation
from .listener import Listener
from .responder import Responder
from .roster import Roster
from .subject import Subject
from .supervisor import Supervisor


class Monitor:
    def __init__(self) -> None:
        self.roster, self.files = Roster(), Files()
        self.responder = Responder(self.files)
        self.supervisor = Supervisor(self.roster, self.responder)
        self.discover: Callable[[Any], None] | None = None  # is shown each unwatched layer that is called
        intercept.acquire()
        self._events = Events(Listener(self.supervisor))
        Lane.on_layer = staticmethod(self._on_layer)
        Lane.on_backward = staticmethod(functools.partial(on_backward, self.supervisor))

    def close(self, release_memory: bool = True) -> None:
        """A forked child must not release memory: it may not touch its parent's GPU."""
        Lane.on_layer = Lane.on_backward = None
        for step in list(self.supervisor.steps):
            step.closed = True
            if release_memory:
                step.progress.clear()
        vars(lane).pop("on_op", None)
        self.responder.close()
        self._events.close()
        intercept.release()

    def add(self, subject: Subject) -> None:
        self.files.open(subject.logbook.journal, subject.out_dir)
        self.roster.add(subject)
        if subject.options.may_skip and not self.responder.accumulation:
            self.responder.accumulation = Accumulation()
        self.supervisor.safely(self.responder.ranks.announce)

    def remove(self, subject: Subject) -> None:
        self.roster.remove(subject)
        for step in list(self.supervisor.steps):
            snapshots = step.progress.snapshots.items()
            step.progress.snapshots = {key: each for key, each in snapshots if each.subject is not subject}

    def _on_layer(self, call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
        """A layer call outside any watched one."""
        __tracebackhide__ = True
        if not paddle.in_dynamic_mode():
            return call(layer, *args, **kwargs)
        info = self.roster.find(layer)
        if info is None and isinstance(layer, paddle.DataParallel):
            self.supervisor.safely(self.responder.ranks.saw, layer)
        if info is None and self.discover is not None:
            self.discover(layer)
            info = self.roster.find(layer)
        if info is None:
            return call(layer, *args, **kwargs)
        if not info.subject.calls:  # the program may have defined an optimizer of its own since it attached
            self._events.cover_optimizers()
        return self.supervisor.step().call_model(info, call, layer, args, kwargs)

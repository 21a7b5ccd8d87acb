"""Connects a session to Paddle: it makes the listeners, and puts in the patches through which they hear."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence

from ..errors import NonFiniteError, brief
from ..framework import intercept
from ..framework.events import Events
from ..framework.observers import SILENT, Observer, set_default_observer
from ..report.notices import forget_reported_errors
from . import method_output
from .exit.rescues import Rescues
from .listeners.backward import BackwardListener
from .listeners.calls import CallListener
from .listeners.saves import SaveListener
from .listeners.updates import UpdateListener
from .listeners.writes import WriteListener
from .model import WatchedModel
from .session import Session


class Installation:
    """A session, with its listeners and patches. `remove` is given a detached model once it may leave the session."""

    def __init__(self, rescues: Rescues, remove: Callable[[WatchedModel], None]) -> None:
        forget_reported_errors()
        self._rescues = rescues
        self._remove = remove
        self.session = Session(self._on_inner_backward, self._on_stop)
        self._backward = BackwardListener(self.session, self._remove_detached)
        calls = CallListener(self.session, self._backward, self._on_first_call)
        updates = UpdateListener(self.session, self._remove_detached)
        writes = WriteListener(self.session)

        intercept.acquire()
        self._events = Events(updates, writes, SaveListener(self.session), self._on_thread_error)
        observer = Observer(
            on_op=calls.on_op,
            on_layer=calls.on_layer,
            on_backward=self._backward.on_backward,
            before_write=writes.before_write,
            on_collective=writes.on_collective,
            is_watching=True,
            is_base=True,
        )
        set_default_observer(observer)

    def add(self, model: WatchedModel) -> None:
        self.session.add(model)
        if model.stops_late:
            self._events.cover_gradient_reads()
        if model.stops_at_first_read:
            self._events.cover_reads()

    def close(self) -> None:
        """Leave Paddle as it was found."""
        set_default_observer(SILENT)
        method_output.stop_waiting()
        self.session.program.gradients.close()
        self._events.close()
        intercept.release()

    def free_memory(self) -> None:
        """Free what the open steps hold. A forked child must not, since it may not touch its parent's GPU."""
        for thread in self.session.program.threads():
            thread.recorder.clear()

    def _on_inner_backward(self, *args: Any) -> Any:
        __tracebackhide__ = True
        return self._backward.on_backward(*args)

    def _on_first_call(self) -> None:
        self._events.cover_optimizers()  # the program may have defined one since it attached
        self._rescues.on_first_call(self.session)

    def _on_stop(self, model: WatchedModel, stop: NonFiniteError) -> None:
        self._rescues.on_stop(self.session, model, stop)

    def _remove_detached(self, models: Sequence[WatchedModel]) -> None:
        for model in models:
            if model.is_detached and self.session.ranks.may_leave(model):
                self._remove(model)

    def _on_thread_error(self, error: BaseException, is_loaders: bool) -> None:
        """Note an exception that is ending the present thread."""
        files = self.session.files
        program = self.session.program
        if is_loaders:
            files.note_in_all(loader_exception=brief(error))
            return
        files.note_in_all(thread_exception=brief(error), thread=threading.current_thread().name)
        thread = program.local.thread
        if thread is not None and any(model.training_thread is thread for model in program.models.values()):
            program.note_end_of_training(error)

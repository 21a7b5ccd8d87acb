"""Decides when a rescue checkpoint is written, which step it may claim, and when it is dropped.

A `finally` block may overwrite the state, and only at exit is it known that nobody caught the exception. So the state
is written as soon as nanwatch meets the exception, and is kept for as long as that exception lives.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from pathlib import Path
from types import FrameType
from typing import Any, Iterator, Mapping, Sequence

from ...core.interruptions import defer_signals
from ...core.sites import stack_frames
from ...core.unwinding import came_straight_here
from ...diagnose.weight_writes import WriteKind
from ...errors import NonFiniteError
from ...fault import Fault
from ...framework.observers import unobserved
from ...report.notices import suppress_internal_errors
from ...storage.journal import PASS, UPDATE
from ...storage.rescue import write_note
from ..model import WatchedModel
from ..ranks.barriers import barriers
from ..session import Session
from . import tracebacks
from .divergence import before_divergence, divergence_of
from .first_weights import FirstWeights
from .occasion import Occasion
from .rescue import Rescue
from .rescue_files import WRITE_ERRORS

_TICKET = "_nanwatch_rescue"
# A program may catch a stop on every bad batch. After this much has been written, stops no longer write a rescue.
_BYTES_FOR_STOPS = 32 << 20
_MIN_BYTES_COUNTED = 1 << 20


class _Ticket:
    """Rides on an exception, and dies with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the exception, as one that is sent to another process, gets a plain number in its place."""
        return int, ()


class Rescues:
    """Holds the rescue checkpoint of the latest exception."""

    def __init__(self) -> None:
        self._first_weights: weakref.WeakKeyDictionary[WatchedModel, FirstWeights | None] = weakref.WeakKeyDictionary()
        self._rescue: Rescue | None = None
        self._ticket: weakref.ref[_Ticket] | None = None
        self._steps: Mapping[WatchedModel, int] = {}  # of each watched model, when the rescue was written
        self._bytes_written: weakref.WeakKeyDictionary[WatchedModel, int] = weakref.WeakKeyDictionary()

    def on_first_call(self, session: Session) -> None:
        """Remember the weights of the models that have not been called yet."""
        for model in session.program.models.values():
            layer = model.inventory.model()
            if model.options.rescue and layer is not None and model not in self._first_weights:
                self._first_weights[model] = None
                with defer_signals(), suppress_internal_errors("rescue"), unobserved(), contextlib.suppress(
                    *WRITE_ERRORS
                ):
                    self._first_weights[model] = FirstWeights(layer)

    def on_stop(self, session: Session, model: WatchedModel, stop: NonFiniteError) -> None:
        """Write the state as the undo has left it. `stop` is about to be raised."""
        with defer_signals(), suppress_internal_errors("rescue"), unobserved():
            handled = sys.exc_info()[1]  # if there is one, the stop comes in an `except` or `finally` block
            if self._has_rescue_for(handled, session):
                return
            self.drop()
            written = self._bytes_written.get(model, 0)
            if written < _BYTES_FOR_STOPS:
                self._write(session, model, stop, is_untouched=handled is None)
            if self._rescue is not None:
                self._bytes_written[model] = written + max(self._rescue.size, _MIN_BYTES_COUNTED)

    def on_end(self, session: Session, model: WatchedModel, error: BaseException) -> None:
        """Write the state, unless that was done earlier. `error` has ended the watch of `model`."""
        with defer_signals(), suppress_internal_errors("rescue"), unobserved():
            if isinstance(error, Exception) and not self._has_rescue_for(error, session):
                self.drop()
                is_untouched = came_straight_here(error) and not any(
                    map(_was_overwritten, session.program.models.values())
                )
                self._write(session, model, error, is_untouched)

    def publish(self, uncaught: BaseException | None, journals: Sequence[Path]) -> list[str]:
        """Name the files if they belong to `uncaught`. Return what to tell the user, and keep that beside a journal."""
        rescue = self._rescue
        if rescue is None or not self._belongs_to(uncaught):
            return []
        try:
            note = rescue.publish()
        finally:
            self.drop()
        beside = [journal for journal in journals if journal.parent == rescue.folder]
        if note.lines:
            with contextlib.suppress(OSError):
                write_note([*beside, *journals][0], note)
        return note.lines

    def drop(self) -> None:
        rescue = self._rescue
        self._rescue = None
        self._ticket = None
        if rescue is not None:
            rescue.close()

    def _belongs_to(self, error: BaseException | None) -> bool:
        if self._ticket is None:
            return False
        return any(vars(each).get(_TICKET, False) is self._ticket() for each in tracebacks.chain_of(error))

    def _has_rescue_for(self, error: BaseException | None, session: Session) -> bool:
        """A program may train on in its `except` block. The one step that may have ended is the step that failed."""
        has_gone_on = any(model.step > self._steps.get(model, 0) + 1 for model in session.program.models.values())
        return self._belongs_to(error) and not has_gone_on

    def _write(self, session: Session, owner: WatchedModel, error: Exception, is_untouched: bool) -> None:
        """`is_untouched` says that the program cannot have changed the state since `error`."""
        models = {model: self._first_weights.get(model) for model in _models_to_rescue(session, owner)}
        if tracebacks.is_interactive() or not any(_has_been_updated(model, first) for model, first in models.items()):
            return
        with barriers.writing(), contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_before_open_step(session, list(models)))
            except WRITE_ERRORS:
                is_untouched = False
            occasion = _occasion_of(session, list(models), error, is_untouched)
            occasion = stack.enter_context(before_divergence(session.program, list(models), occasion))
            rescue = Rescue(session, list(models), occasion)
            rescue.write(models, _frames_around(error))
            self._keep(rescue, error, session)

    def _keep(self, rescue: Rescue, error: Exception, session: Session) -> None:
        ticket = _Ticket()
        vars(error)[_TICKET] = ticket
        self._rescue = rescue
        self._ticket = weakref.ref(ticket, lambda _: self.drop())
        self._steps = weakref.WeakKeyDictionary({model: model.step for model in session.program.models.values()})


def _models_to_rescue(session: Session, owner: WatchedModel) -> list[WatchedModel]:
    """List the owner and the models beside it. One that another thread is training has no part in the exception."""
    watched = []
    for model in session.program.models.values():
        is_apart = model.inventory.is_in_use_elsewhere and model.inventory.last_user != owner.inventory.last_user
        if model is owner or not (model.is_detached or is_apart):
            watched.append(model)
    return [model for model in watched if model.options.rescue and model.inventory.model() is not None]


@contextlib.contextmanager
def _before_open_step(session: Session, models: list[WatchedModel]) -> Iterator[None]:
    """Undo, for the length of the block, what a step that an exception has cut short did to the statistics."""
    thread = session.program.thread()
    with contextlib.ExitStack() as stack:
        if thread.recorder.calls:
            for model in models:
                stack.enter_context(thread.undo.peek_before(model.inventory, thread.recorder.calls))
        yield


def _has_been_updated(model: WatchedModel, first: FirstWeights | None) -> bool:
    """An update by hand may go unseen, so with no optimizer the weights themselves must show it."""
    if model.was_updated_by_optimizer or model.was_trained_earlier or model.other_optimizers():
        return True
    if not model.has_new_gradients:
        return False
    return first is None or not first.is_untrained()


def _was_overwritten(model: WatchedModel) -> bool:
    write = model.unscanned_write
    return write is not None and write.kind in (WriteKind.LOADED, WriteKind.WRITTEN)


def _traceback_frames(error: Exception) -> list[FrameType]:
    if error.__traceback__ is None:
        return []
    return tracebacks.frames_of(error)


def _frames_around(error: Exception) -> list[FrameType]:
    """List the frames that the exception has left, and then those that are still running."""
    return [*_traceback_frames(error), *stack_frames()]


def _occasion_of(session: Session, models: list[WatchedModel], error: Exception, is_untouched: bool) -> Occasion:
    stops = [each.fault for each in tracebacks.chain_of(error) if isinstance(each, NonFiniteError)]
    fault = None
    if isinstance(error, NonFiniteError):
        fault = error.fault
    step = None
    if is_untouched and not any(model.has_other_weights for model in models):
        step = _step_of(session, models, fault)
    if fault is not None and fault.position:
        position = fault.position
    else:
        position = models[0].attachment.loop.position(_frames_around(error))
    was_updating = not stops and any(_was_updating(model, error) for model in models)
    return Occasion(step, position, was_updating, divergence_of(session.program, models, stops))


def _step_of(session: Session, models: list[WatchedModel], fault: Fault | None) -> int | None:
    """Return the first step whose update the state does not hold, or None if that is not known."""
    if fault is not None and fault.phase not in ("optimizer", "parameter"):
        return fault.step
    waiting = [model for model in models if model.has_new_gradients]
    if not waiting or session.program.thread().recorder.calls:
        return models[0].step
    if any(model.was_updated_by_optimizer for model in waiting):
        return models[0].last_step  # the count rose at the end of backward, and the update has not come
    return None  # an update by hand may have been made, or a part of it


def _was_updating(model: WatchedModel, error: Exception) -> bool:
    if model.inventory.now[PASS] == UPDATE:
        return True
    steps = [frame for frame in _traceback_frames(error) if frame.f_code.co_name in ("step", "minimize")]
    return any(frame.f_locals.get("self") is each for frame in steps for each in model.other_optimizers())

"""Begins and ends watches: by request, when a model is dropped, in a forked child, and at exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
import weakref
from typing import Any, Sequence

import paddle

from ..doctor.installation import environment, warn_if_card_unusable
from ..errors import NonFiniteError, brief
from ..framework import distributed, optimizers, tensors
from ..framework.lane import unobserved
from ..sites import is_user_frame
from ..watch import Watch
from . import response, sinks
from .aftermath import Aftermath, uncaught_exception
from .checks import frames_of
from .files import discard
from .monitor import Monitor
from .subject import Alarm, Subject

_monitor: Monitor | None = None
_finalizers: dict[Subject, weakref.finalize] = {}
_aftermath = Aftermath()
_lock = threading.RLock()


def monitor() -> Monitor:
    global _monitor
    with _lock:
        _monitor = _monitor or Monitor()
        return _monitor


def _as_optimizers(given: Any) -> list[Any]:
    candidates = [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
    found = [optimizers.unwrap(candidate) for candidate in candidates]
    for candidate, optimizer in zip(candidates, found):
        if optimizer is None:
            raise TypeError(
                f"optimizer must be a paddle.optimizer.Optimizer, or a list of them, not {type(candidate).__name__}"
            )
    return found


def _make_way(model: Any) -> None:
    """An explicit watch, or that of a larger model, takes over from one that `nanwatch run` began."""
    subjects: Sequence[Subject] = _monitor.roster.subjects if _monitor else ()
    inside = {id(layer) for layer in model.sublayers(include_self=True)}
    for subject in subjects:
        info = subject.inventory.layers.get(id(model))
        is_watched = info is not None and info.ref() is model
        if subject.is_automatic and (is_watched or id(subject.inventory.model()) in inside):
            end(subject, None, look=False)
        elif is_watched:
            raise RuntimeError(
                "nanwatch is already attached to this model, or to one that holds it. Detach that watch first."
            )


def begin(watch: Watch, model: Any, optimizer: Any = None) -> Subject:
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch cannot watch Paddle in static-graph mode. Call paddle.disable_static() first.")
    given = _as_optimizers(optimizer)
    model = distributed.unwrap(model)
    with _lock:
        _make_way(model)
        first = next((parameter for parameter in model.parameters() if tensors.has_memory(parameter)), None)
        device = paddle.get_device() if first is None else tensors.device_of(first)
        with unobserved():
            warn_if_card_unusable(device)
        subject = Subject(model, watch, environment(device))
        for each in given:
            subject.add_optimizer(each)
        monitor().add(subject)
        _finalizers[subject] = weakref.finalize(model, end, subject, None, False)
        _finalizers[subject].atexit = False
        watch.on_detach(functools.partial(end, subject))
    return subject


def is_watching(subject: Subject) -> bool:
    return subject in _finalizers


def settle(subject: Subject) -> None:
    """Act now on whatever has been found and put off."""
    __tracebackhide__ = True
    running = monitor()
    alarm = running.supervisor.last_look([subject])
    running.responder.raise_held()
    if alarm:
        running.responder.alone(alarm)


def end(subject: Subject, error: BaseException | None, look: bool = True) -> None:
    """`error` is the exception that ends the watch. Nothing is raised over one."""
    __tracebackhide__ = True
    running = _monitor
    if running is None or subject not in _finalizers:
        return
    if isinstance(error, SystemExit) and not error.code:
        error = None
    subject.after_stop = None
    known = len(subject.watch.faults)
    try:
        if look and error is None:
            settle(subject)
        elif (
            look and isinstance(error, (Exception, SystemExit)) and not isinstance(error, (NonFiniteError, MemoryError))
        ):
            running.supervisor.safely(_diagnose_crash, running, subject, error)
    finally:
        with _lock:
            _close(running, subject, error, len(subject.watch.faults) > known)


def _diagnose_crash(running: Monitor, subject: Subject, error: BaseException) -> None:
    alarm: Alarm | None = running.roster.weights[subject].poll(True)
    alarm = alarm or running.supervisor.check([subject], lambda check, _: sinks.after_exception(check, error))
    if alarm:
        fault = alarm.diagnosis.fault
        fault.notes.append(f"Then came {brief(error)}")
        response.file_fault(alarm, running.files)
        subject.watch.faults.append(fault)


def _close(running: Monitor, subject: Subject, error: BaseException | None, new_fault: bool) -> None:
    global _monitor
    _finalizers.pop(subject).detach()
    journal, faults = subject.logbook.journal, subject.watch.faults
    crashed = (
        error is not None and not isinstance(error, NonFiniteError) and (new_fault or isinstance(error, Exception))
    )
    stopped = bool(faults) and faults[-1].action == "raise"
    journal.note.ended, journal.note.ended_at = (
        "exception" if crashed else "stopped" if stopped else "finished",
        time.time(),
    )
    journal.note.site = None
    if crashed and error is not None:
        journal.note.exception = brief(error)
        frame = next((frame for frame in frames_of(error) if is_user_frame(frame)), None)
        journal.note.site = frame and f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    journal.save_note()
    running.remove(subject)
    place = running.files.close(journal)
    if place and crashed and error is not None and (new_fault or not faults):
        _aftermath.keep(place, error, new_fault)
    elif place and not faults:
        discard(*place)
    if not running.roster.subjects and running.discover is None:
        _monitor = None
        running.close()


def _at_exit() -> None:
    error = uncaught_exception()
    for subject in list(_finalizers):
        with contextlib.suppress(NonFiniteError):  # its report is printed; an exit handler can do no more
            # sys.exit leaves no trace here. A step cut short may mean that the user's own check called it.
            cut_short = (
                _monitor is not None and _monitor.supervisor.step().progress.calls and not _monitor.responder.held
            )
            end(subject, error or (SystemExit("the program ended before this step's backward") if cut_short else None))
    _aftermath.conclude(error)


def _in_forked_child() -> None:
    """A DataLoader's worker is no part of the run, and must not write to its parent's journal."""
    global _monitor, _lock
    _lock = threading.RLock()
    running, _monitor = _monitor, None
    if running is not None:
        for finalizer in _finalizers.values():
            finalizer.detach()
        _finalizers.clear()
        running.files.abandon()
        running.close(release_memory=False)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)

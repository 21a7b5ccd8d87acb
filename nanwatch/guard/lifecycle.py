"""Begins and ends watches: by request, when a model is dropped, in a forked child, and at exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from typing import Any

import paddle

from ..core.sites import is_user_frame
from ..doctor.installation import environment, warn_if_card_unusable
from ..errors import NonFiniteError, brief
from ..framework import distributed, intercept, optimizers, tensors
from ..framework.events import Events
from ..framework.layers import Layer
from ..framework.observers import SILENT, Current, unobserved
from ..report import notices
from ..report.notices import suppress_internal_errors
from ..watch import Watch
from . import method_output
from .exit import crash
from .exit.exit_report import Ending, Endings
from .exit.files import discard
from .exit.rescues import Rescues
from .listeners.calls import Hooks
from .model import WatchedModel
from .ranks.barriers import barriers
from .session import Session


class _Installed:
    """A session, and the patches that connect Paddle to it."""

    def __init__(self) -> None:
        notices.reported_errors.clear()
        self.hooks = Hooks()
        self.session = self.hooks.session
        self.finalizers: dict[WatchedModel, weakref.finalize] = {}
        intercept.acquire()
        self.events = Events(*[self.hooks.updates] * 3, self.hooks.updates.on_thread_error)  # type: ignore
        self.hooks.on_first_call = self._on_first_call
        self.hooks.updates.on_detached = _remove
        Current.observer = self.hooks.observer

    def _on_first_call(self) -> None:
        self.events.cover_optimizers()  # the program may have defined one since it attached
        _rescues.on_first_call(self.session)

    def close(self, release_memory: bool = True) -> None:
        """A forked child must not release memory: it may not touch its parent's GPU."""
        Current.observer = SILENT
        method_output.stop_waiting()
        for thread in list(self.session.threads) if release_memory else ():
            thread.recorder.clear()
        self.session.gradients.close()
        self.events.close()
        intercept.release()


_installed: _Installed | None = None
_rescues = Rescues()
_endings = Endings(_rescues)
_lock = threading.RLock()


def _install() -> _Installed:
    global _installed
    with _lock:
        _installed = _installed or _Installed()
        return _installed


def hooks() -> Hooks:
    """For `nanwatch run`, which must see layers before any is watched."""
    return _install().hooks


def _as_optimizers(given: Any) -> list[optimizers.Optimizer]:
    candidates = given if isinstance(given, (list, tuple)) else [given]
    found = []
    for candidate in () if given is None else candidates:
        found.append(optimizers.unwrap(candidate))
        if found[-1] is None:
            raise TypeError(
                f"optimizer must be a paddle.optimizer.Optimizer, or a list of them, not {type(candidate).__name__}"
            )
    return found


def _watches_in_the_way(layer: Layer) -> list[WatchedModel]:
    """An explicit watch, or that of a larger model, takes over from one that `nanwatch run` began."""
    if _installed is None:
        return []
    session = _installed.session
    infos = filter(None, map(session.registry.find, layer.sublayers(include_self=True)))
    overlapping = session.models_of(info.inventory for info in infos)
    holder = session.registry.find(layer)
    for model in overlapping:
        if holder is not None and holder.inventory is model.inventory and not (model.is_automatic or model.is_detached):
            raise RuntimeError(
                "nanwatch is already attached to this model, or to one that holds it. Detach that watch first."
            )
    return [model for model in overlapping if model.is_automatic or model.is_detached]


def begin(watch: Watch, wrapper: Layer, optimizer: Any = None, is_automatic: bool = False) -> WatchedModel:
    """`wrapper` is the model itself, or a DataParallel or the like around it."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch cannot watch Paddle in static-graph mode. Call paddle.disable_static() first.")
    given, layer = _as_optimizers(optimizer), distributed.unwrap(wrapper)
    with _lock, unobserved():
        earlier = _watches_in_the_way(layer)
        first = next((parameter for parameter in layer.parameters() if tensors.has_memory(parameter)), None)
        device = paddle.get_device() if first is None else tensors.device_of(first)
        warn_if_card_unusable(device)
        model = WatchedModel(layer, watch, environment(device))
        model.is_automatic = model.adopts_optimizers = is_automatic
        for each in given:
            model.add_optimizer(each)
        installed = _install()
        model.on_stop = functools.partial(_rescues.on_stop, installed.session)
        installed.finalizers[model] = weakref.finalize(layer, _on_deleted, model)
        installed.finalizers[model].atexit = False
        for other in earlier:
            if other.inventory.model() is layer:
                installed.session.peers.hand_over(other, model)
            _on_dropped(other)
        installed.session.add(model)
        if model.stops_late:
            installed.events.cover_gradient_reads()
        if model.stops_at_first_read:
            installed.events.cover_reads()
        with suppress_internal_errors("agreement between ranks"):
            installed.session.peers.join(model, None if wrapper is layer else wrapper, is_call=False)
        watch.on_detach(functools.partial(end, model), functools.partial(_settle_updates, model))
    return model


def is_watching(model: WatchedModel) -> bool:
    return _installed is not None and model in _installed.finalizers and not model.is_detached


def settle(model: WatchedModel) -> None:
    """Act now on whatever has been found and put off."""
    __tracebackhide__ = True
    _install().session.settle([model])


def _settle_updates(model: WatchedModel) -> None:
    __tracebackhide__ = True
    if is_watching(model):
        _install().session.settle_weights([model])


def end(model: WatchedModel, error: BaseException | None, look: bool = True) -> None:
    """`error` is the exception that ends the watch. Nothing is raised over one."""
    __tracebackhide__ = True
    if _installed is None or not is_watching(model):
        return
    session = _installed.session
    if isinstance(error, SystemExit) and not error.code:
        error = None
    model.after_stop = None
    known = len(model.watch.faults)
    try:
        if look and error is None:
            session.settle([model])
        elif look and error is not None and _is_worth_a_diagnosis(error):
            with suppress_internal_errors("post-mortem"), unobserved():
                crash.diagnose_crash(session, model, error)
    except NonFiniteError as stop:
        error = stop
        raise
    finally:
        with _lock:
            try:
                _close_journal(session, model, error, len(model.watch.faults) > known)
            finally:  # Ctrl-C may come while the rescue is written
                if model.inventory.model() is None or session.peers.may_leave(model):
                    _remove(model)


def _is_worth_a_diagnosis(error: BaseException | None) -> bool:
    return isinstance(error, (Exception, SystemExit)) and not isinstance(error, (NonFiniteError, MemoryError))


def _on_deleted(model: WatchedModel) -> None:
    """End the watch of a model that is gone. A `finally` block may delete it while its stop is on the way out."""
    error = sys.exc_info()[1]
    if isinstance(error, NonFiniteError) and any(fault is error.fault for fault in model.watch.faults):
        end(model, error, look=False)
    _on_dropped(model)


def _on_dropped(model: WatchedModel) -> None:
    end(model, None, look=False)
    _remove(model)


def _close_journal(session: Session, model: WatchedModel, error: BaseException | None, has_new_fault: bool) -> None:
    model.is_detached = True
    model.watch.count_with(None)
    journal, faults = model.history.journal, model.watch.faults
    note = journal.note
    note.ended, note.ended_at, note.site = "finished", time.time(), None
    if error is not None and not isinstance(error, NonFiniteError) and (has_new_fault or isinstance(error, Exception)):
        note.ended, note.exception = "exception", brief(error)
        frame = next(filter(is_user_frame, crash.frames_of(error)), None)
        note.site = frame and f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        with suppress_internal_errors("journal"):
            note.position = model.loop.position(crash.frames_of(error))
    elif faults and faults[-1].action == "raise":
        note.ended = "stopped"
    with suppress_internal_errors("journal"):
        journal.save_note()
    model.inventory.now = list(journal.now)
    place = session.files.close(journal)
    with suppress_internal_errors("report"):
        model.fault_counts.tell_totals(model.step)
    is_crash = note.ended == "exception"
    if place and error is not None and (is_crash or isinstance(error, NonFiniteError)):
        batch = _last_batch(session, model, error)
        _endings.keep(Ending(*place, is_crash, has_new_fault and is_crash, bool(faults), batch), error)
        _rescues.on_end(session, model, error)
    elif place and not faults:
        discard(*place)


def _last_batch(session: Session, model: WatchedModel, error: BaseException) -> dict:
    """Return the inputs of the step that crashed. After a stop, the fault's bundle has them."""
    if isinstance(error, NonFiniteError) or any(each.action == "raise" for each in model.watch.faults[-1:]):
        return {}
    with suppress_internal_errors("post-mortem"), unobserved(), contextlib.suppress(
        OSError, MemoryError
    ):  # as a broken device raises
        return crash.last_batch(session, model, error)
    return {}


def _remove(model: WatchedModel) -> None:
    global _installed
    with _lock:
        installed = _installed
        if installed is None or model not in installed.finalizers:
            return
        installed.finalizers.pop(model).detach()
        installed.session.remove(model)
        if not installed.finalizers and installed.hooks.discover is None:
            _installed = None
            installed.close()


def at_exit() -> None:
    has_stopped = False
    error = crash.uncaught_exception()
    if error is None and _installed is not None:
        error = _installed.session.thread_error
    for model in list(_installed.finalizers) if _installed else ():
        # sys.exit leaves no trace here. A step cut short may mean that the user's own check called it.
        calls = _installed.session.thread().recorder.calls if _installed else []
        is_cut_short = error is None and any(call.is_training for call in calls)
        try:
            if is_cut_short and is_watching(model):
                known = len(model.watch.faults)
                ending = SystemExit("the program ended before this step's backward")
                with suppress_internal_errors("post-mortem"), unobserved():
                    crash.diagnose_crash(_install().session, model, ending)
                if len(model.watch.faults) > known:
                    _close_journal(_install().session, model, ending, True)
            end(model, error)
        except NonFiniteError as stop:  # its report is printed
            error, has_stopped = stop, True
    with barriers.writing_at_exit(has_failed=error is not None):
        _endings.conclude(error)
    if has_stopped:
        _exit_with_failure()


def _exit_with_failure() -> None:
    """An exit handler cannot set the status. One of C's can, once Python has shut down in the usual way."""
    if sys.platform == "win32":  # which has no such handler with an argument, so the earlier ones are left out
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    else:
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


def _in_forked_child() -> None:
    """A DataLoader's worker is no part of the run, and must not write to its parent's journal."""
    global _installed, _lock
    _lock = threading.RLock()
    _rescues.drop()
    installed, _installed = _installed, None
    if installed is not None:
        for finalizer in installed.finalizers.values():
            finalizer.detach()
        installed.session.files.abandon()
        installed.close(release_memory=False)


atexit.register(at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)

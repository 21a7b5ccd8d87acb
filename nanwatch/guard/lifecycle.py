"""Begins and ends watches: by request, when a model is dropped, in a forked child, and at exit."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
import threading
import weakref
from typing import Any

import paddle

from ..doctor.installation import environment, warn_if_card_unusable
from ..errors import NonFiniteError
from ..framework import distributed, optimizers, tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..messages import say
from ..report.notices import suppress_internal_errors, warn
from ..watch import Watch
from .exit import tracebacks
from .exit.closing import close_journal
from .exit.crash import check_crash
from .exit.exit_report import ExitReport
from .exit.rescues import Rescues
from .installation import Installation
from .model import Attachment, WatchedModel
from .ranks.barriers import barriers
from .recovery.support import obstacle_to_rollbacks
from .session import Session

_installation: Installation | None = None  # while any model is watched, and all through `nanwatch run`
_finalizers: dict[WatchedModel, weakref.finalize] = {}  # of each model in the session
_rescues = Rescues()
_exit_report = ExitReport(_rescues)
_lock = threading.RLock()


def _install() -> Installation:
    global _installation
    with _lock:
        if _installation is None:
            _installation = Installation(_rescues, _remove)
        return _installation


def session() -> Session:
    """Return the session, and begin one if there is none."""
    return _install().session


def begin(watch: Watch, wrapper: Layer, optimizer: Any, attachment: Attachment) -> WatchedModel:
    """Begin to watch a model. `wrapper` is the model itself, or a DataParallel or the like around it."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch cannot watch Paddle in static-graph mode. Call paddle.disable_static() first.")
    named_optimizers = _as_optimizers(optimizer)
    layer = distributed.unwrap(wrapper)
    with _lock, unobserved():
        replaced = _watches_to_replace(layer)
        device = _device_of(layer)
        warn_if_card_unusable(device)
        model = WatchedModel(layer, watch, attachment, environment(device))
        for each in named_optimizers:
            model.name_optimizer(each)

        installation = _install()
        finalizer = weakref.finalize(layer, _on_deleted, model)
        finalizer.atexit = False
        _finalizers[model] = finalizer
        for earlier in replaced:
            if earlier.inventory.model() is layer:
                installation.session.ranks.hand_over(earlier, model)
                model.take_over_from(earlier)
            _give_way(earlier, watch)
        installation.add(model)
        with suppress_internal_errors("agreement between ranks"):
            installation.session.join_ranks(model, None if wrapper is layer else wrapper, is_call=False)
        watch.on_detach(functools.partial(end, model), functools.partial(_settle_weights, model))
        _warn_if_no_rollback(model)
    return model


def _warn_if_no_rollback(model: WatchedModel) -> None:
    if model.options.on_fault == "rollback":
        with suppress_internal_errors("rollback"):
            obstacle = obstacle_to_rollbacks(model)
            if obstacle is not None:
                warn(say("warning.no_rollback", obstacle=obstacle))


def _as_optimizers(given: Any) -> list[optimizers.Optimizer]:
    if given is None:
        return []
    if not isinstance(given, (list, tuple)):
        given = [given]
    found = []
    for candidate in given:
        optimizer = optimizers.unwrap(candidate)
        if optimizer is None:
            raise TypeError(
                f"optimizer must be a paddle.optimizer.Optimizer, or a list of them, not {type(candidate).__name__}"
            )
        found.append(optimizer)
    return found


def _device_of(layer: Layer) -> str:
    for parameter in layer.parameters():
        if tensors.has_memory(parameter):
            return tensors.device_of(parameter)
    return paddle.get_device()


def _watches_to_replace(layer: Layer) -> list[WatchedModel]:
    """List the watches that give way to a new one: this layer's own, those of `nanwatch run`, and those that ended."""
    if _installation is None:
        return []
    program = _installation.session.program
    info = program.registry.find(layer)
    replaced = []
    for model in program.models_in(layer):
        if model.inventory.model() is layer or model.attachment.is_automatic or model.is_detached:
            replaced.append(model)
        elif info is not None and info.inventory is model.inventory:
            raise RuntimeError("nanwatch is already attached to a model that holds this one. Detach that watch first.")
    return replaced


def _give_way(earlier: WatchedModel, watch: Watch) -> None:
    """Drop a model for a new watch, and end its own watch with it. One that had ended may have moved on since."""
    was_watched = is_watching(earlier)
    _drop(earlier)
    if was_watched and earlier.watch is not watch:
        earlier.watch.end(None)


def is_watching(model: WatchedModel) -> bool:
    return model in _finalizers and not model.is_detached


def _settle_weights(model: WatchedModel) -> None:
    __tracebackhide__ = True
    if is_watching(model):
        session().settle_weights([model])


def end(model: WatchedModel, error: BaseException | None, check: bool = True) -> None:
    """End a watch. `error` is the exception that ends it, and nothing is raised over one.

    With `check`, first act on all that has been put off, or look for a harmful value behind the exception.
    """
    __tracebackhide__ = True
    if not is_watching(model):
        return
    running = session()
    if isinstance(error, SystemExit) and not error.code:
        error = None
    model.begin_ending()
    has_new_fault = False
    try:
        if check and error is None:
            running.settle([model])
        elif check and error is not None and _is_worth_a_diagnosis(error):
            has_new_fault = check_crash(running, model, error)
    except NonFiniteError as stop:
        error = stop
        raise
    finally:
        with _lock:
            try:
                _detach(running, model, error, has_new_fault)
            finally:  # Ctrl-C may come while the rescue is written
                if model.inventory.model() is None or running.ranks.may_leave(model):
                    _remove(model)


def _is_worth_a_diagnosis(error: BaseException) -> bool:
    return isinstance(error, (Exception, SystemExit)) and not isinstance(error, (NonFiniteError, MemoryError))


def _detach(running: Session, model: WatchedModel, error: BaseException | None, has_new_fault: bool) -> None:
    model.detach()
    ended = close_journal(running, model, error, has_new_fault)
    if ended is not None and error is not None:
        _exit_report.add(ended, error)
        _rescues.on_end(running, model, error)


def _on_deleted(model: WatchedModel) -> None:
    """End the watch of a model that is gone. A `finally` block may delete it while its stop is on the way out."""
    error = sys.exc_info()[1]
    if isinstance(error, NonFiniteError) and any(fault is error.fault for fault in model.watch.faults):
        end(model, error, check=False)
    _drop(model)


def _drop(model: WatchedModel) -> None:
    """End a watch with no check, and without waiting for the other ranks."""
    end(model, None, check=False)
    _remove(model)


def _remove(model: WatchedModel) -> None:
    """Take a model out of the session. With the last one, leave Paddle as it was found."""
    global _installation
    with _lock:
        installation = _installation
        if installation is None or model not in _finalizers:
            return
        _finalizers.pop(model).detach()
        installation.session.remove(model)
        if not _finalizers and not installation.session.program.is_discovering:
            _installation = None
            installation.close()
            installation.free_memory()


def at_exit() -> None:
    """End all the watches as the process exits, and print what the exception that ended it has left."""
    error = tracebacks.uncaught_exception()
    if error is None and _installation is not None:
        error = _installation.session.program.thread_error
    has_stopped = False
    for model in list(_finalizers):
        try:
            if error is None:
                _check_unfinished_step(model)
            end(model, error)
        except NonFiniteError as stop:  # its report has been printed
            error = stop
            has_stopped = True
    with barriers.writing_at_exit(has_failed=error is not None):
        _exit_report.conclude(error)
    if has_stopped:
        _exit_with_failure()


def _check_unfinished_step(model: WatchedModel) -> None:
    """Look for a fault in a step that has had no backward. The user's own check for NaN may have called `sys.exit`.

    That call leaves no trace by the time of the exit handlers.
    """
    if not is_watching(model) or not session().program.thread().recorder.has_training_call:
        return
    ending = SystemExit("the program ended before this step's backward")
    if check_crash(session(), model, ending):
        _detach(session(), model, ending, has_new_fault=True)


def _exit_with_failure() -> None:
    """Make the exit status 1. Python's exit handlers cannot, but one of C's can, once Python has shut down as usual."""
    if sys.platform == "win32":  # it has no such handler with an argument, so the remaining handlers are left out
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    else:
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


def _in_forked_child() -> None:
    """Drop the parent's session. A DataLoader's worker is no part of the run, and must not write to its journal."""
    global _installation, _lock
    _lock = threading.RLock()
    _rescues.drop()
    installation = _installation
    _installation = None
    while _finalizers:
        _, finalizer = _finalizers.popitem()
        finalizer.detach()
    if installation is not None:
        installation.session.files.abandon()
        installation.close()


atexit.register(at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)

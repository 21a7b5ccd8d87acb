"""What nanwatch does when weights are updated, loaded or saved, and when a loss is scaled."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable

import paddle

from ..framework import optimizers, tensors
from ..framework.lane import lane, unobserved
from ..report.journal import IDLE, UPDATE
from ..sites import user_site
from . import checkpoints, gradients
from .responder import trainable
from .subject import Subject, set_pass
from .supervisor import Supervisor

_MAX_SCALED = 16


class Listener:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._roster = supervisor, supervisor.roster
        self._updating: set[int] = set()  # threads: `step` and `minimize` call each other

    def on_update(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        supervisor, thread = self._supervisor, threading.get_ident()
        ignored = thread in self._updating or lane.muted or not paddle.in_dynamic_mode()
        subjects = None if ignored else supervisor.safely(self._roster.trained_by, optimizer)
        if not subjects:
            return run()
        checked = [subject for subject in subjects if optimizer in subject.optimizers]
        if self._ranks_skip(subjects, bool(checked)) or _has_nothing_left(optimizer, subjects):
            return None
        site = user_site()
        set_pass(subjects, UPDATE)
        self._updating.add(thread)
        try:
            # An optimizer that takes a closure runs whole steps in here.
            with contextlib.nullcontext() if isinstance(optimizer, paddle.optimizer.LBFGS) else unobserved():
                result = run()
        finally:
            self._updating.discard(thread)
        set_pass(subjects, IDLE)
        supervisor.updates, supervisor.update_is_due = supervisor.updates + 1, False
        for subject in self._roster.still_watched(subjects):
            supervisor.safely(self._roster.weights[subject].after_update, optimizer, site)
        supervisor.poll_weights(checked)
        return result

    def _ranks_skip(self, subjects: list[Subject], is_checked: bool) -> bool:
        """Ranks that did not meet after backward meet here."""
        __tracebackhide__ = True
        responder = self._supervisor.responder
        meets = responder.ranks.unsettled and (responder.ranks.wrapped or is_checked)
        skips = meets and responder.meet(None, subjects, [], after_all_reduce=False)
        for parameter in trainable(subjects) if skips else ():
            gradients.clear(parameter, keep_buffer=True)
        return skips

    def on_scale(self, scaler: Any, loss: Any) -> None:
        if not lane.muted and paddle.in_dynamic_mode() and optimizers.active_scale(scaler) is not None:
            scaled = self._supervisor.step().progress.scaled
            scaled[:] = [*scaled, (scaler, loss)][-_MAX_SCALED:]

    def on_load(self, layer: Any) -> None:
        info = self._roster.find(layer)
        for subject in () if lane.replaying else [info.subject] if info else self._roster.subjects:
            self._roster.weights[subject].loaded()

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        supervisor = self._supervisor
        state = supervisor.safely(checkpoints.watched_state, content, self._roster.subjects) or []
        if state:
            cause = supervisor.last_look(list(dict.fromkeys(subject for subject, *_ in state)))
            poisoned = supervisor.safely(checkpoints.poisoned, state, target, user_site())
            alarm = cause or poisoned  # the update that made the value says more than the save that met it
            if alarm:
                alarm.kind = "save" if poisoned else alarm.kind
                supervisor.responder.alone(alarm)
        with unobserved():
            result = run()
        path = checkpoints.path_of(target)
        for subject, item, name, _ in state if path else ():
            if name == item.name and item is next(
                iter(subject.inventory.parameters), None
            ):  # the weights, not just the moments
                subject.logbook.note_checkpoint(path)
        return result


def _has_nothing_left(optimizer: Any, subjects: list[Subject]) -> bool:
    """A skip has taken all of this update's gradients. Some optimizers and clips fail when they find none."""
    if isinstance(optimizer, paddle.optimizer.LBFGS) or not any(subject.skips_in_a_row for subject in subjects):
        return False
    return all(gradient is None for gradient in tensors.gradients_of(optimizers.parameters_of(optimizer)))

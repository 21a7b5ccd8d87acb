"""Runs the checks around model calls, and keeps nanwatch's own failures away from the user."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Iterable, Sequence, TypeVar

from ..diagnose.tape import Entry
from ..errors import brief, warn
from ..framework.lane import lane, unobserved
from ..sites import user_site
from . import sinks
from .checks import Check
from .responder import Responder
from .roster import Roster
from .step import Step
from .subject import Alarm, Subject
from .weights import Change

T = TypeVar("T")
_MAX_UNREAD = 1 << 14


class Supervisor:
    def __init__(self, roster: Roster, responder: Responder) -> None:
        self.roster, self.responder = roster, responder
        self.steps: weakref.WeakSet[Step] = weakref.WeakSet()
        self.updates = 0
        self.update_is_due = False  # gradients have been computed since an optimizer last ran
        self._local = threading.local()
        self._has_failed = False

    def step(self) -> Step:
        """This thread's. Ops are taped only in threads that have one, which leaves data loaders alone."""
        step = getattr(self._local, "step", None)
        if step is None:
            step = self._local.step = Step(self)
            self.steps.add(step)
            lane.on_op = step.on_op
        return step

    def own_failure(self, error: Exception) -> None:
        self.step().progress.clear()
        if not self._has_failed:
            self._has_failed = True
            warn(f"an internal error left a step unchecked ({brief(error)}). Training goes on; please report this.")

    def safely(self, work: Callable[..., T], *args: Any) -> T | None:
        self.step()
        try:
            with unobserved():
                return work(*args)
        except Exception as error:
            self.own_failure(error)
            return None

    def check(self, subjects: Iterable[Subject], look: Callable[..., Alarm | None], *args: Any) -> Alarm | None:
        """`look` is one of the functions in sinks.py."""
        watched, progress = self.roster.still_watched(subjects), self.step().progress
        if not watched:
            return None
        weights = functools.partial(self.roster.bad_weights, watched)
        return self.safely(lambda: look(Check(progress, self.roster.layers, watched), *args, weights))

    def respond(self, alarm: Alarm | None) -> None:
        __tracebackhide__ = True
        if alarm:
            progress = self.step().progress
            if alarm.kind != "evaluation" or alarm.subject.options.on_fault == "raise":
                alarm.snapshots = [*progress.snapshots.values(), *alarm.snapshots]
            try:
                self.responder.between_meetings(alarm)
            except BaseException:
                progress.end_step()
                raise

    def poll_weights(self, subjects: Iterable[Subject]) -> None:
        """Act on scans of the weights that have finished, without waiting for any."""
        __tracebackhide__ = True
        pending = [subject for subject in self.roster.still_watched(subjects) if self.roster.weights[subject].has_work]
        if pending:
            self.respond(self.safely(self.roster.bad_weights, pending, False, False))

    def before_call(self, subject: Subject) -> None:
        __tracebackhide__ = True
        weights = self.roster.weights.get(subject)
        if weights is not None and weights.has_work:
            self.safely(self.responder.ranks.announce)
            self.safely(weights.before_call)
            self.poll_weights([subject])

    def after_call(self, entry: Entry, result: Any, crowded: bool) -> None:
        __tracebackhide__ = True
        progress = self.step().progress
        subjects = [snapshot.subject for snapshot in entry.snapshots]
        if entry.layer is not None and not (entry.training and entry.ambient.gradients):
            alarm = self.check(subjects, sinks.after_evaluation, entry, result)
            if alarm:
                alarm.snapshots = list(entry.snapshots)
            progress.after_evaluation(entry)
            self.respond(alarm)
        elif crowded:
            subjects = [snapshot.subject for snapshot in progress.snapshots.values()]
            has_state = any(subject.inventory.state for subject in subjects)
            is_full = len(progress.layers) + len(progress.spans) > _MAX_UNREAD
            alarm = self.check(subjects, sinks.without_backward) if has_state or is_full else None
            progress.make_room()
            self.respond(alarm)
        else:
            self.poll_weights(subjects)

    def after_grad(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        __tracebackhide__ = True
        subjects = self.roster.owners_of(inputs)
        if subjects:
            self.update_is_due = True
            self.respond(self.check(subjects, sinks.after_grad, inputs, results))

    def on_write(self, tensor: Any) -> None:
        for subject in self.roster.owners_of([tensor]):
            by_hand, step = self.update_is_due and not tensor.stop_gradient, subject.watch.step
            self.roster.weights[subject].unchecked = Change(by_hand, max(0, step - 1) if by_hand else step, user_site())

    def last_look(self, subjects: list[Subject]) -> Alarm | None:
        """Settle what is outstanding: the latest update, and forward calls that have had no backward."""
        for subject in subjects:
            if subject.calls:
                self.safely(self.roster.weights[subject].before_call)
        step = self.step()
        if step.progress.calls and step.entry is None:
            return self.check(subjects, sinks.without_backward)
        return self.safely(self.roster.bad_weights, subjects)

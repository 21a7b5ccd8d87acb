"""The one object per process that knows all watched models. It receives Paddle's events and calls the checks."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Callable, Iterable, Sequence, TypeVar

import paddle
from paddle import in_dynamic_mode

from ..diagnose.tape import Entry, Held, ancestors
from ..errors import brief, warn
from ..framework import intercept, optimizers
from ..framework.events import Events
from ..framework.lane import Lane, lane, plain_layer_call, unobserved
from ..framework.layers import is_builtin
from ..report.journal import BACKWARD, DIAGNOSIS, IDLE, PASS, STEP, UPDATE
from ..sites import user_site
from . import checkpoints, gradients, sinks
from .checks import Check
from .files import Files
from .inventory import LayerInfo
from .responder import Responder, trainable
from .step import Step
from .subject import Alarm, Subject
from .weights import Change, Weights

T = TypeVar("T")
_MAX_UNREAD = 1 << 14


class Monitor:
    def __init__(self) -> None:
        self.registry: dict[int, LayerInfo] = {}
        self.subjects: list[Subject] = []
        self.weights: dict[Subject, Weights] = {}
        self.traces_ops = False
        self.discover: Callable[[Any], None] | None = None
        self.files = Files()
        self.responder = Responder(self.files)
        self._local = threading.local()
        self._steps: weakref.WeakSet[Step] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trained: weakref.WeakKeyDictionary[Any, list[Subject]] = weakref.WeakKeyDictionary()
        self._updates = 0
        self._updated_since_backward = True
        self._has_failed = False
        intercept.acquire()
        self._events = Events(self)
        Lane.on_layer, Lane.on_backward = staticmethod(self.on_layer), staticmethod(self.on_backward)

    def close(self, release_memory: bool = True) -> None:
        """A forked child must not release memory: it may not touch its parent's GPU."""
        Lane.on_layer = Lane.on_backward = None
        for step in list(self._steps):
            step.closed = True
            if release_memory:
                step.progress.clear()
        vars(lane).pop("on_op", None)
        self.responder.close()
        self._events.close()
        intercept.release()

    def step(self) -> Step:
        """This thread's. Ops are taped only in threads that have one, which leaves data loaders alone."""
        step = getattr(self._local, "step", None)
        if step is None:
            step = self._local.step = Step(self)
            self._steps.add(step)
            lane.on_op = step.on_op
        return step

    def add(self, subject: Subject) -> None:
        self.subjects = [*self.subjects, subject]
        self.weights[subject] = Weights(subject)
        if subject.options.may_skip and not self.responder.accumulation:
            self.responder.accumulation = gradients.Accumulation()
        self._index()
        self.step()
        self.responder.ranks.announce()

    def remove(self, subject: Subject) -> None:
        self.subjects = [other for other in self.subjects if other is not subject]
        self.weights.pop(subject).close()
        self._index()
        for step in list(self._steps):
            progress = step.progress
            progress.snapshots = {key: each for key, each in progress.snapshots.items() if each.subject is not subject}

    def _index(self) -> None:
        found: dict[int, LayerInfo] = {}
        for subject in self.subjects:
            for info in subject.inventory.layers.values():
                info.column, info.now = subject.logbook.column_of(info.name), subject.logbook.journal.now
            found.update(subject.inventory.layers)
        for subject in self.subjects:  # a model inside another stays its own watch's
            model = subject.inventory.model()
            if model is not None:
                found[id(model)] = subject.inventory.layers[id(model)]
                code = None if is_builtin(model) else getattr(type(model).forward, "__code__", None)
                found.update(
                    {id(code): found[id(model)]} if code else {}
                )  # for model.forward(x), which is no layer call
        self.registry.update(found)
        for key in set(self.registry) - set(found):
            del self.registry[key]
        self.traces_ops = any(subject.options.level == "op" for subject in self.subjects)
        self._trained.clear()

    def own_failure(self, error: Exception) -> None:
        self.step().progress.clear()
        if not self._has_failed:
            self._has_failed = True
            warn(f"an internal error left a step unchecked ({brief(error)}). Training goes on; please report this.")

    def safely(self, work: Callable[[], T]) -> T | None:
        try:
            with unobserved():
                return work()
        except Exception as error:
            self.own_failure(error)
            return None

    def refresh(self, subject: Subject, stranger: Any = None) -> None:
        """The model has changed, or has called an unknown layer. One without parameters counts once per class."""
        if stranger is not None:
            mark = stranger if stranger.parameters(include_sublayers=False) else type(stranger)
            if mark in self._strangers or subject not in self.weights:
                return
            self._strangers.add(mark)
        subject.snapshot_shapes.clear()
        self.safely(subject.inventory.refresh)
        self._index()

    def _weights_first(self, subjects: Iterable[Subject], afresh: bool, wait: bool = True) -> Alarm | None:
        for subject in subjects:
            weights = self.weights[subject]
            alarm = weights.poll(wait)
            if not alarm and afresh and not subject.is_ruined:
                weights.scan_parameters()
                alarm = weights.poll(True)
            if alarm:
                weights.loaded()  # if the user goes on without mending them, say so again
                return alarm
        return None

    def check(self, subjects: Iterable[Subject], look: Callable[..., Alarm | None], *args: Any) -> Alarm | None:
        watched = [subject for subject in dict.fromkeys(subjects) if subject in self.weights]
        if not watched:
            return None
        weights = functools.partial(self._weights_first, watched)
        return self.safely(lambda: look(Check(self.step().progress, self.registry, watched), *args, weights))

    def _respond(self, alarm: Alarm | None) -> None:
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

    def on_layer(self, call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if in_dynamic_mode():
            info = self.registry.get(id(layer))
            if info is None or info.ref() is not layer:
                if isinstance(layer, paddle.DataParallel):
                    self.safely(lambda: self.responder.ranks.saw(layer))
                if self.discover is not None:
                    self.discover(layer)
                info = self.registry.get(id(layer))
            if info is not None and info.ref() is layer:
                return self.step().call_model(info, call, layer, args, kwargs)
        return call(layer, *args, **kwargs)

    def before_call(self, subject: Subject) -> None:
        __tracebackhide__ = True
        weights = self.weights.get(subject)
        if weights is not None and weights.has_work:
            if subject.calls <= 2:
                self._events.cover_optimizers()
                self.safely(self.responder.ranks.announce)
            self.safely(weights.before_call)
            self._respond(self.safely(lambda: self._weights_first([subject], False, wait=False)))

    def after_call(self, entry: Entry, result: Any, crowded: bool) -> None:
        __tracebackhide__ = True
        progress = self.step().progress
        subjects = [snapshot.subject for snapshot in entry.snapshots if snapshot.subject in self.weights]
        if entry.layer is not None and not (entry.training and entry.ambient.gradients):
            alarm = self.check(subjects, sinks.after_evaluation, entry, result)
            if alarm:
                alarm.snapshots = list(entry.snapshots)
            progress.after_evaluation(entry)
            self._respond(alarm)
        elif crowded:
            subjects = [snapshot.subject for snapshot in progress.snapshots.values()]
            waits = (
                any(subject.inventory.state for subject in subjects)
                or len(progress.layers) + len(progress.spans) > _MAX_UNREAD
            )
            alarm = self.check(subjects, sinks.without_backward) if waits else None
            progress.make_room()
            self._respond(alarm)
        elif any(self.weights[subject].has_work for subject in subjects):
            self._respond(self.safely(lambda: self._weights_first(subjects, False, wait=False)))

    def after_grad(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        __tracebackhide__ = True
        ids = set(map(id, inputs))
        subjects = [subject for subject in self.subjects if not ids.isdisjoint(subject.inventory.tensor_ids)]
        if subjects:
            self._updated_since_backward = False
            self._respond(self.check(subjects, sinks.after_grad, inputs, results))

    def on_backward(self, run: Callable[[], Any], roots: list[Any], seeds: list[Any], retain_graph: bool) -> Any:
        __tracebackhide__ = True
        step = self.step()
        progress, tracer = step.progress, step.progress.tracer
        sources = self.safely(lambda: [progress.tape.source_of(root) for root in roots]) or []
        spent = ancestors(sources, through_gradients=True)
        snapshots = [*progress.snapshots.values(), *(snapshot for entry in spent for snapshot in entry.snapshots)]
        involved = [subject for subject in dict.fromkeys(each.subject for each in snapshots) if subject in self.weights]
        subjects = involved or self.subjects
        self.safely(lambda: self._before_backward(subjects))
        if tracer:
            tracer.call_layer = plain_layer_call
        with unobserved(**(tracer.handlers() if tracer else {})):
            result = tracer.on_backward(run, roots, seeds, retain_graph) if tracer else run()
        try:
            _set_pass(subjects, DIAGNOSIS)
            alarm = self.check(subjects, sinks.after_backward, roots if involved else [], sources, seeds, self._updates)
            self._after_backward(alarm, subjects, list(progress.snapshots.values()), spent)
        finally:
            progress.tape.after_backward(() if retain_graph else spent)
            progress.end_step()
            self._end_step(subjects)
        return result

    def _before_backward(self, subjects: list[Subject]) -> None:
        _set_pass(subjects, BACKWARD)
        for subject in subjects:
            if subject.gradients_are_stale:
                subject.gradients_are_stale = False
                gradients.clear_non_finite(trainable([subject]))
        if self.responder.accumulation:
            self.responder.accumulation.before_backward(trainable(subjects))

    def _after_backward(
        self, alarm: Alarm | None, subjects: list[Subject], snapshots: list[Any], spent: list[Entry]
    ) -> None:
        __tracebackhide__ = True
        responder, ranks = self.responder, self.responder.ranks
        synced, ranks.will_sync, ranks.unsettled = ranks.will_sync, False, ranks.exist
        skips = [subject.skips_in_a_row for subject in subjects]
        if synced and subjects:
            responder.meet(alarm, subjects, snapshots, after_all_reduce=True)
        elif alarm:
            # An unwatched model in the same graph has the bad gradients too.
            held = (source.tensor for entry in spent for source in entry.sources if type(source) is Held)
            others = [tensor for tensor in held if tensor.persistable and not tensor.stop_gradient]
            responder.between_meetings(alarm, list({id(each): each for each in trainable(subjects) + others}.values()))
        for subject, before in zip(subjects, skips):
            if subject.skips_in_a_row == before:
                subject.skips_in_a_row = 0

    def _end_step(self, subjects: list[Subject]) -> None:
        self._updated_since_backward = False
        if self.responder.accumulation:
            self.responder.accumulation.forget()
        for subject in subjects:
            weights = self.weights.get(subject)
            if weights and not weights.unchecked:  # if no optimizer reports an update, one made by hand may follow
                weights.unchecked = Change(True, subject.watch.step)
        for subject in self.subjects:
            subject.watch.step += 1
            now = subject.logbook.journal.now
            now[STEP], now[PASS] = subject.watch.step, IDLE

    def _trained_by(self, optimizer: Any) -> list[Subject]:
        if optimizer not in self._trained:
            parameters = optimizers.parameters_of(optimizer)
            ids = set(map(id, parameters))
            subjects = [subject for subject in self.subjects if not ids.isdisjoint(subject.inventory.tensor_ids)]
            for subject in subjects:
                if subject.adopts_optimizers:
                    subject.add_optimizer(optimizer)
            unwatched = [
                each
                for each in parameters
                if not any(id(each) in other.inventory.tensor_ids for other in self.subjects)
            ]
            if subjects and unwatched and optimizer in subjects[0].optimizers:
                subjects[0].inventory.adopt(unwatched)
            self._trained[optimizer] = subjects
        return self._trained[optimizer]

    def on_update(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        updating = getattr(self._local, "updating", False)
        subjects = (
            [] if updating or lane.muted or not in_dynamic_mode() else self.safely(lambda: self._trained_by(optimizer))
        )
        if not subjects:
            return run()
        ranks = self.responder.ranks
        meets = ranks.unsettled and (ranks.wrapped or any(optimizer in subject.optimizers for subject in subjects))
        if meets and self.responder.meet(None, subjects, [], after_all_reduce=False):
            for parameter in trainable(subjects):
                gradients.clear(parameter, keep_buffer=True)
            return None
        site = user_site()
        _set_pass(subjects, UPDATE)
        self._local.updating = True
        try:
            # An optimizer that takes a closure runs whole steps in here.
            with contextlib.nullcontext() if isinstance(optimizer, paddle.optimizer.LBFGS) else unobserved():
                result = run()
        finally:
            self._local.updating = False
        _set_pass(subjects, IDLE)
        self._updates += 1
        self._updated_since_backward = True
        self._respond(self.safely(lambda: self._after_update(optimizer, subjects, site)))
        return result

    def _after_update(self, optimizer: Any, subjects: list[Subject], site: Any) -> Alarm | None:
        subjects = [subject for subject in subjects if subject in self.weights]
        for subject in subjects:
            self.weights[subject].after_update(optimizer, site)
        return self._weights_first(
            [subject for subject in subjects if optimizer in subject.optimizers], False, wait=False
        )

    def on_scale(self, scaler: Any, loss: Any) -> None:
        if not lane.muted and in_dynamic_mode() and optimizers.active_scale(scaler) is not None:
            scaled = self.step().progress.scaled
            scaled[:] = [*scaled[-15:], (scaler, loss)]

    def on_load(self, layer: Any) -> None:
        info = self.registry.get(id(layer))
        for subject in [info.subject] if info and info.ref() is layer else self.subjects:
            if not lane.replaying:
                self.weights[subject].loaded()

    def on_write(self, tensor: Any) -> None:
        for subject in self.subjects:
            if id(tensor) in subject.inventory.tensor_ids:
                step = subject.watch.step
                by_hand = not self._updated_since_backward and not tensor.stop_gradient
                self.weights[subject].unchecked = Change(by_hand, max(0, step - 1) if by_hand else step, user_site())

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        state = self.safely(lambda: checkpoints.watched_state(content, self.subjects))
        if state:
            site = user_site()
            subjects = list(dict.fromkeys(subject for subject, *_ in state))
            cause = self.safely(lambda: self.last_look(subjects))
            alarm = self.safely(lambda: checkpoints.poisoned(state, target, site))
            if cause:
                cause.kind = "save" if alarm else cause.kind
            if cause or alarm:
                self.responder.alone(cause or alarm)  # type: ignore[arg-type]
        with unobserved():
            result = run()
        for subject, _, name, _ in state or ():
            if (
                checkpoints.path_of(target)
                and subject.inventory.parameters
                and name == subject.inventory.parameters[0].name
            ):
                subject.logbook.note_checkpoint(checkpoints.path_of(target))
        return result

    def last_look(self, subjects: list[Subject]) -> Alarm | None:
        """Settle what is outstanding: the latest update, and forward calls that have had no backward."""
        for subject in subjects:
            if subject.calls:
                self.weights[subject].before_call()
        if self.step().progress.calls and self.step().entry is None:
            return self.check(subjects, sinks.without_backward)
        return self._weights_first(subjects, False)


def _set_pass(subjects: Iterable[Subject], running: int) -> None:
    for subject in subjects:
        subject.logbook.journal.now[PASS] = running

"""Turns a program's layer calls, ops and backward calls into a recorded step, and has that judged at each moment."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, Callable

from paddle import in_dynamic_mode

from ...capture.inventory import LayerInfo
from ...capture.recorder import is_training_call
from ...capture.tape import Entry, ancestors, external_tensors
from ...core.interruptions import defer_signals
from ...core.sites import user_site
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework import distributed, intercept
from ...framework.collectives import Collective
from ...framework.execution_state import grad_enabled
from ...framework.layers import Layer
from ...framework.observers import Observer, observing, unobserved
from ...framework.ops import OpSpec
from ...framework.tensors import Tensor
from ...replay.tracer import Tracer
from ...replay.values import Keep
from ...report.notices import suppress_internal_errors
from ...storage.journal import BACKWARD, IDLE
from .. import method_output, retry_forward
from ..checks import backward
from ..checks.check import Check
from ..model import WatchedModel, set_pass
from ..session import Session, ThreadState
from .updates import Updates

_MAX_CALLS, _MAX_UNREAD_SLOTS = 16, 1 << 14  # without a backward
_MAX_TRACED_OPS, _MAX_TRACED_EVALUATIONS = 100_000, 4


class Hooks:
    """The observer of all code outside a layer call. What it raises is meant for the user."""

    def __init__(self) -> None:
        self.session = Session(self.on_backward)
        self.updates = Updates(self.session)
        self.discover: Callable[[Layer], None] | None = None  # is shown each unwatched layer that is called
        self.on_first_call: Callable[[], None] = lambda: None
        self.observer = Observer(
            self.on_op,
            self.on_layer,
            self.on_backward,
            self.updates.before_write,
            is_watching=True,
            on_collective=self.updates.on_collective,
            is_base=True,
        )

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        thread = self.session.local.thread
        if thread is None or not in_dynamic_mode():
            return spec.function(*args, **kwargs)
        recorder = thread.recorder
        if recorder.trace is not None and len(recorder.trace.ops) > _MAX_TRACED_OPS:
            self.session.renew_trace(recorder)
        if type(spec) is Collective:
            return recorder.record_collective(spec, args, kwargs)
        if not spec.is_composite:
            return recorder.record_op(spec, args, kwargs)
        if self.session.is_capturing():
            with unobserved():
                return spec.function(*args, **kwargs)
        for model in self.session.models.values():  # it may call any of them
            self._before_call(model)
        entry, result = recorder.record_composite(spec, args, kwargs)
        if spec.attribute == intercept.GRAD and not args[4]:  # without create_graph, the results are final
            self._after_grad(thread, args[1], result)
        elif entry is not None and entry.snapshots:
            self._after_training_call(thread)
        return result

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if not in_dynamic_mode():
            return call(layer, *args, **kwargs)
        if self.session.is_capturing():
            with unobserved():
                return call(layer, *args, **kwargs)
        info = self.session.registry.find(layer) or self._find_new(layer)
        if info is None:
            return self._call_stranger(call, layer, args, kwargs)
        model, thread = self.session.models[info.inventory], self.session.thread()
        self._before_call(model)
        trace = self._trace_first_evaluation(thread, model, info, layer)
        try:
            return self._call_watched(thread, model, info, call, layer, args, kwargs)
        finally:
            if trace is not None and thread.recorder.trace is trace:
                self.session.renew_trace(thread.recorder)

    def _trace_first_evaluation(
        self, thread: ThreadState, model: WatchedModel, info: LayerInfo, layer: Layer
    ) -> Tracer | None:
        """Begin a trace, if this is the first evaluation call from its line. It shows which infinities are meant."""
        if thread.recorder.trace is not None or is_training_call(info, layer):
            return None
        if not model.allowances.wants_trace(info, user_site()):
            return None
        return self.session.begin_trace(thread.recorder, Keep.NON_FINITE)

    def _call_watched(
        self,
        thread: ThreadState,
        model: WatchedModel,
        info: LayerInfo,
        call: Callable[..., Any],
        layer: Layer,
        args: tuple,
        kwargs: dict,
    ) -> Any:
        __tracebackhide__ = True
        try:
            entry, result = thread.recorder.record_layer(info, call, layer, args, kwargs)
        except Exception as error:
            again = retry_forward.call_again(self.session, info, call, layer, args, kwargs, error)
            if again is None:
                raise
            entry, result = again
        if entry is None:
            return result
        model.history.note_site(entry.site)
        if entry.is_training:
            model.training_thread = thread
            self._after_training_call(thread)
        else:
            self._after_evaluation(thread, model, entry, result, layer)
        return result

    def _find_new(self, layer: Layer) -> LayerInfo | None:
        with suppress_internal_errors("recorder"), unobserved():
            info = self.session.registry.find_new(layer)
            if info is not None:
                return info
        if self.discover is not None:
            self.discover(layer)
        return self.session.registry.find(layer)

    def _call_stranger(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        """Its ops are taped. Without gradients it is one entry instead, since a teacher has many ops."""
        __tracebackhide__ = True
        session, thread = self.session, self.session.local.thread
        inner = distributed.unwrap(layer)
        info = None if inner is layer else session.registry.find(inner)
        if info is not None:
            with suppress_internal_errors("agreement between ranks"):
                session.peers.join(session.models[info.inventory], layer)
        if info is not None or thread is None:
            return call(layer, *args, **kwargs)
        if grad_enabled() or session.registry.holds_watched_layers(layer):
            return thread.recorder.unwatched.call(call, layer, args, kwargs)
        return thread.recorder.record_layer(None, call, layer, args, kwargs)[1]

    def _before_call(self, model: WatchedModel) -> None:
        __tracebackhide__ = True
        if not model.inventory.calls:
            self.on_first_call()
        self.session.take_over_late([model])
        self.session.judge_late()
        if model.change is not None or model.pending:
            self.session.scan_weights(model)
            self.session.judge_pending([model], wait=False)
        set_pass([model], IDLE)

    def _after_training_call(self, thread: ThreadState) -> None:
        __tracebackhide__ = True
        recorder = thread.recorder
        is_full = recorder.unread_scans > _MAX_UNREAD_SLOTS
        if len(recorder.calls) <= _MAX_CALLS and not is_full:
            return
        models = self.session.models_of(thread.undo.unchecked)
        if models and (is_full or any(model.inventory.state for model in models)):
            self.session.judge_after_weights(backward.without_backward(recorder, models))
        thread.undo.drop_checked([model.inventory for model in models])
        del recorder.calls[:-1]  # those whose results are in use live on through the tape

    def _after_evaluation(
        self, thread: ThreadState, model: WatchedModel, entry: Entry | None, result: Any, layer: Layer | None
    ) -> None:
        """`layer` has returned `result`; or else a method of the model has, which is no layer call."""
        __tracebackhide__ = True
        session, recorder = self.session, thread.recorder
        called = [snapshot.inventory for snapshot in entry.snapshots] if entry else []
        models = session.models_of([model.inventory, *called])
        if not any(each.is_training for each in recorder.calls):
            session.act_on_held(only_stops=True)
        case = None
        with suppress_internal_errors("recorder"), unobserved():
            case = backward.after_evaluation(recorder, models, entry, result)
        if case is None:
            return
        case.site = entry.site if entry else user_site()
        case.survived = thread.survived.get(entry) if entry else None
        if layer is not model.inventory.model():
            case.output_is_inner = functools.partial(self._await_method, thread, model)
        session.judge_after_weights(case)
        if (
            entry is not None
            and not entry.execution_state.gradients
            and not any(read.bad for read in case.record.scans.read())
        ):
            entry.release()  # it made nothing that could be to blame, and may hold a whole key-value cache
        is_loop = len(recorder.calls) > _MAX_TRACED_EVALUATIONS or not grad_enabled()
        if is_loop and not any(each.is_training for each in recorder.calls):
            del recorder.calls[:-1]
            session.renew_trace(recorder)
        elif entry is not None and entry.execution_state.gradients:
            self._after_training_call(thread)

    def _await_method(
        self,
        thread: ThreadState,
        model: WatchedModel,
    ) -> bool:
        """If a method of the model has called the layer, the model's output is what that method returns."""
        frame = method_output.calling_method(model.inventory)
        if frame is not None:
            method_output.when_it_returns(frame, functools.partial(self._after_method, thread, model))
        return frame is not None

    def _after_method(self, thread: ThreadState, model: WatchedModel, frame: FrameType, result: Any) -> None:
        __tracebackhide__ = True
        if model.inventory in self.session.models:
            with method_output.past(frame):
                self._after_evaluation(thread, model, None, result, None)

    def _after_grad(self, thread: ThreadState, inputs: list[Tensor], results: list[Tensor | None]) -> None:
        __tracebackhide__ = True
        session, recorder = self.session, thread.recorder
        pairs = [pair for pair in zip(inputs, results) if pair[1] is not None and session.registry.slot_of(pair[0])]
        if not pairs:
            return
        weights, gradients = [weight for weight, _ in pairs], [gradient for _, gradient in pairs]
        entries = ancestors([recorder.tape.source_of(gradients[0])])
        if any(entry.scaling for entry in entries):
            return
        models = session.models_of([*session.registry.owners_of(weights), *thread.undo.unchecked])
        for model in session.models_of(session.registry.owners_of(weights)):
            model.has_new_gradients = True
        case = backward.after_grad(recorder, session.registry, models, weights, gradients)
        case.spent, case.parameters = entries, weights
        try:
            session.judge_after_weights(case)
        finally:
            recorder.end_step()
            session.renew_trace(recorder)

    def on_backward(self, run: Callable[[], Any], roots: list[Tensor], seeds: list[Tensor], retain_graph: bool) -> Any:
        """The outermost backward call: the one point in a step where nanwatch waits, and the last before the update."""
        __tracebackhide__ = True
        session, thread = self.session, self.session.thread()
        recorder = thread.recorder
        with unobserved():
            if session.is_capturing():
                return run()
            method_output.stop_waiting()
            session.judge_late()
            graph = backward.Graph(roots, recorder, session.registry)
            trained = models = session.models_of(graph.inventories)
            if graph.has_gaps:  # any model's gradients may be about to change
                trained = session.models_of(session.models)
                models = session.models_of([*graph.inventories, *session.models])
            elif not thread.undo.unchecked.issubset(graph.inventories):
                models = session.models_of([*graph.inventories, *thread.undo.unchecked])
            self._before_backward(graph, trained)
            if recorder.trace is None:
                result = run()
            else:
                # A handler's exception would meet the trace's gradient hooks, and Paddle would make an OSError of it.
                with defer_signals(), observing(recorder.trace.observer_for_backward()):
                    result = recorder.trace.on_backward(run, roots, seeds, retain_graph)
            try:
                if models:
                    case = backward.after_backward(recorder, graph, roots, seeds, trained, models)
                    case.is_spent = not retain_graph
                    self._judge_or_put_off(thread, case)
                else:
                    recorder.tape.after_backward(() if retain_graph else graph.entries)
            finally:
                self._end_step(thread, trained)
        self.updates.remove_detached(trained)
        return result

    def _before_backward(self, graph: backward.Graph, trained: list[WatchedModel]) -> None:
        session = self.session
        with suppress_internal_errors("recorder"):
            for model in trained:
                session.registry.refresh_if_stale(model.inventory)
                if not model.inventory.calls:  # its weights are used with no layer call
                    session.scan_weights(model)
                session.peers.join(model)
            session.gradients.clear_stale()
            if session.gradients.may_skip and not session.peers.decide_at_update(trained):
                trainable = [weight for model in trained for weight in model.inventory.trainable()[1]]
                session.gradients.copy_aside([*graph.unwatched, *trainable])
        for model in trained:
            model.begin_backward()
            if not model.trained_steps:
                model.first_inputs.update({id(each): each for each in external_tensors(ancestors(graph.roots))})
        set_pass(trained, BACKWARD)

    def _judge_or_put_off(self, thread: ThreadState, case: Check) -> None:
        __tracebackhide__ = True
        session, recorder = self.session, thread.recorder
        case.update = case.models[0].updates
        case.survived = thread.take_survived(case.spent)
        session.peers.after_backward(case)
        is_late = not (case.is_meeting or case.survived or thread.is_updating or recorder.running)
        for model in case.models:
            is_late = is_late and model.stops_late and not model.inventory.was_called_elsewhere
        if case.waits_for_vote:  # nothing can be decided before then, so there is no need to wait for the device
            case.models[0].pending.append(case)
            recorder.trace = None
        elif is_late:
            thread.late, recorder.trace = case, None
            for model in case.models:
                model.training_thread = thread
        else:
            session.judge_after_weights(case)

    def _end_step(self, thread: ThreadState, trained: list[WatchedModel]) -> None:
        recorder = thread.recorder
        for model in trained:
            model.has_new_gradients, model.inventory.trains_in = True, None
            model.trained_steps += 1
            if not model.has_had_optimizer and model.change is None:  # an update by hand may follow, and go unseen
                model.note_change(WeightWrite(WriteKind.UPDATED, model.step))
        self.session.count_step()
        set_pass(trained, IDLE)
        recorder.end_step()
        self.session.renew_trace(recorder)

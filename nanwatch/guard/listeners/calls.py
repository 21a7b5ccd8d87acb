"""Listens to the ops and the layer calls that run outside any watched call, and has them recorded."""

from __future__ import annotations

from typing import Any, Callable

from paddle import in_dynamic_mode

from ...capture.inventory import LayerInfo
from ...capture.recorder import is_training_call
from ...framework import distributed, intercept
from ...framework.collectives import Collective
from ...framework.execution_state import grad_enabled
from ...framework.layers import Layer
from ...framework.observers import unobserved
from ...framework.ops import OpSpec
from ...report.notices import suppress_internal_errors
from ...storage.journal import IDLE
from .. import retry_forward
from ..model import WatchedModel, note_phase
from ..session import Session
from ..thread_state import ThreadState
from .backward import BackwardListener
from .evaluation import EvaluationListener
from .piled_calls import check_piled_calls

_MAX_TRACED_OPS = 100_000


class CallListener:
    """Handles each outermost op and layer call. `on_first_call` is told before a model's first."""

    def __init__(self, session: Session, backward: BackwardListener, on_first_call: Callable[[], None]) -> None:
        self._session = session
        self._program = session.program
        self._backward = backward
        self._evaluation = EvaluationListener(session)
        self._on_first_call = on_first_call

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        thread = self._program.local.thread
        if thread is None or not in_dynamic_mode():
            return spec.function(*args, **kwargs)
        recorder = thread.recorder
        if recorder.trace is not None and len(recorder.trace.ops) > _MAX_TRACED_OPS:
            self._program.tracing.renew(recorder)
        if type(spec) is Collective:
            return recorder.record_collective(spec, args, kwargs)
        if spec.is_composite:
            return self._call_composite(thread, spec, args, kwargs)
        return recorder.record_op(spec, args, kwargs)

    def _call_composite(self, thread: ThreadState, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Call a PyLayer, `paddle.grad` or a compiled function. It may call any of the watched models."""
        __tracebackhide__ = True
        if self._program.is_capturing_graph():
            with unobserved():
                return spec.function(*args, **kwargs)
        for model in self._program.models_free_here():
            self._before_call(model)
            if grad_enabled() and not model.has_other_weights:
                self._session.snapshot_keeper.before_training_call(model)
        entry, result = thread.recorder.record_composite(spec, args, kwargs)
        if spec.attribute == intercept.GRAD:
            inputs = args[1]
            creates_graph = args[4]
            if not creates_graph:  # so the results are final
                self._backward.after_grad(inputs, result)
                return result
        if entry is not None and entry.snapshots:
            check_piled_calls(self._session, thread)
        return result

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        program = self._program
        if not in_dynamic_mode():
            return call(layer, *args, **kwargs)
        if program.is_capturing_graph():
            with unobserved():
                return call(layer, *args, **kwargs)
        program.discovery.before_call(layer)
        info = program.registry.find(layer) or self._find_new(layer)
        if info is None:
            return self._call_unwatched(call, layer, args, kwargs)
        model = program.models[info.inventory]
        recorder = program.thread().recorder
        self._before_call(model)
        if is_training_call(info, layer) or (grad_enabled() and not model.has_other_weights):
            self._session.snapshot_keeper.before_training_call(model)
        trace = self._evaluation.trace_if_first(model, info, layer)
        try:
            return self._call_watched(model, info, call, layer, args, kwargs)
        finally:
            if trace is not None and recorder.trace is trace:
                program.tracing.renew(recorder)

    def _call_watched(
        self, model: WatchedModel, info: LayerInfo, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict
    ) -> Any:
        __tracebackhide__ = True
        thread = self._program.thread()
        try:
            entry, result = thread.recorder.record_layer(info, call, layer, args, kwargs)
        except Exception as error:
            retried = retry_forward.call_again(self._session, info, call, layer, args, kwargs, error)
            if retried is None:
                raise
            entry, result = retried
        if entry is None:
            return result
        model.history.note_site(entry.site)
        if entry.is_training:
            model.note_training_in(thread)
            check_piled_calls(self._session, thread)
        else:
            self._evaluation.after_call(model, entry, result, layer)
        return result

    def _find_new(self, layer: Layer) -> LayerInfo | None:
        """Look for an unknown layer. A watched model may have gained it, or `nanwatch run` may now watch it."""
        registry = self._program.registry
        with suppress_internal_errors("recorder"), unobserved():
            info = registry.find_new(layer)
            if info is not None:
                return info
        self._program.discovery.on_call(layer)
        return registry.find(layer)

    def _call_unwatched(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        """Call a layer that is not watched. Under `no_grad`, record it as one entry, not op by op."""
        __tracebackhide__ = True
        program = self._program
        wrapped = self._model_wrapped_by(layer)
        if wrapped is not None:
            with suppress_internal_errors("agreement between ranks"):
                self._session.join_ranks(wrapped, layer)
        thread = program.local.thread
        if wrapped is not None or thread is None:
            return call(layer, *args, **kwargs)
        if grad_enabled() or program.registry.holds_watched_layers(layer):
            return thread.recorder.unwatched.call(call, layer, args, kwargs)
        _, result = thread.recorder.record_layer(None, call, layer, args, kwargs)
        return result

    def _model_wrapped_by(self, layer: Layer) -> WatchedModel | None:
        """Return the watched model inside a DataParallel or a like wrapper. Return None for any other layer."""
        inner = distributed.unwrap(layer)
        if inner is layer:
            return None
        info = self._program.registry.find(inner)
        if info is None:
            return None
        return self._program.models[info.inventory]

    def _before_call(self, model: WatchedModel) -> None:
        """Run the checks that must not wait past a call of the model."""
        __tracebackhide__ = True
        session = self._session
        if model.inventory.calls == 0:
            self._on_first_call()
        session.run_late_checks_of_ended_threads([model])
        session.run_late_check()
        session.queue_weights_check(model)
        session.run_finished(model)
        note_phase([model], IDLE)

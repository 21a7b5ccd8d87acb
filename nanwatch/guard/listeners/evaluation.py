"""Has the result of each evaluation call checked, before the program gets it."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, Callable

from ...capture.inventory import LayerInfo
from ...capture.recorder import is_training_call
from ...capture.tape import Entry
from ...core.sites import user_site
from ...framework.execution_state import grad_enabled
from ...framework.layers import Layer
from ...framework.observers import unobserved
from ...replay.tracer import Tracer
from ...replay.values import Keep
from ...report.notices import suppress_internal_errors
from .. import method_output
from ..checks.evaluation import EvaluationCheck
from ..model import WatchedModel
from ..queue import Until
from ..session import Session
from .piled_calls import check_piled_calls

_MAX_KEPT_CALLS = 4  # with gradients on; more than this are an evaluation loop, and no backward will follow


class EvaluationListener:
    """Handles the calls that no backward need follow."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._program = session.program

    def trace_if_first(self, model: WatchedModel, info: LayerInfo, layer: Layer) -> Tracer | None:
        """Begin a trace, if this is the first evaluation call from its line. It shows which infinities are meant."""
        recorder = self._program.thread().recorder
        if recorder.trace is not None or is_training_call(info, layer):
            return None
        if not model.allowances.wants_trace(info, user_site()):
            return None
        return self._program.tracing.begin(recorder, Keep.NON_FINITE)

    def after_call(self, model: WatchedModel, call: Entry, result: Any, layer: Layer) -> None:
        """Check what a layer of the model has returned."""
        __tracebackhide__ = True
        wait_for_method = None
        if layer is not model.inventory.model():
            wait_for_method = functools.partial(self._wait_for_method, model)
        self._check(model, call, result, wait_for_method)

    def _wait_for_method(self, model: WatchedModel) -> bool:
        """Have the result of the model's running method checked. Return False if none is running."""
        frame = method_output.calling_method(model.inventory)
        if frame is None:
            return False
        method_output.when_it_returns(frame, functools.partial(self._after_method, model))
        return True

    def _after_method(self, model: WatchedModel, frame: FrameType, result: Any) -> None:
        __tracebackhide__ = True
        if model.inventory in self._program.models:
            with method_output.returning_from(frame):
                self._check(model, None, result, functools.partial(self._wait_for_method, model))

    def _check(
        self, model: WatchedModel, call: Entry | None, result: Any, wait_for_method: Callable[[], bool] | None
    ) -> None:
        __tracebackhide__ = True
        session = self._session
        program = self._program
        inventories = [model.inventory]
        failed_call = None
        if call is not None:
            inventories += [snapshot.inventory for snapshot in call.snapshots]
            failed_call = session.queue.first(Until.BACKWARD, call)
        models = program.models_of(inventories)
        if not program.thread().recorder.has_training_call:
            session.act_alone(only_stops=True)
        check = None
        with suppress_internal_errors("recorder"), unobserved():
            check = EvaluationCheck.seal(program, models, call, result, failed_call, wait_for_method)
        if check is None:
            return
        session.run_in_order(check)
        if call is not None and not call.execution_state.gradients and check.is_all_finite():
            call.release()  # it made nothing that could be to blame, and may hold a whole key-value cache
        self._forget_earlier_calls(call)

    def _forget_earlier_calls(self, call: Entry | None) -> None:
        __tracebackhide__ = True
        thread = self._program.thread()
        recorder = thread.recorder
        is_loop = len(recorder.calls) > _MAX_KEPT_CALLS or not grad_enabled()
        if is_loop and not recorder.has_training_call:
            recorder.forget_all_calls_but_the_last()
            self._program.tracing.renew(recorder)
        elif call is not None and call.execution_state.gradients:
            check_piled_calls(self._session, thread)

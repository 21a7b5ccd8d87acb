"""Listens to backward calls and to `paddle.grad`. Each of them ends a step."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

from ...capture.recorder import Recorder
from ...capture.tape import Entry, ancestors, external_tensors
from ...core.interruptions import defer_signals
from ...framework.observers import observing, unobserved
from ...framework.tensors import Tensor
from ...report.notices import suppress_internal_errors
from ...storage.journal import BACKWARD, IDLE
from .. import method_output
from ..checks.backward import BackwardCheck
from ..checks.check import CheckResult
from ..checks.grad import GradCheck
from ..graph import Graph
from ..model import WatchedModel, note_phase
from ..queue import Until
from ..session import Session


class BackwardListener:
    """Runs each outermost backward, and has its step checked. `after_step` is given the models that it trained."""

    def __init__(self, session: Session, after_step: Callable[[Sequence[WatchedModel]], None]) -> None:
        self._session = session
        self._program = session.program
        self._after_step = after_step

    def on_backward(self, run: Callable[[], Any], roots: list[Tensor], seeds: list[Any], retain_graph: bool) -> Any:
        __tracebackhide__ = True
        program = self._program
        recorder = program.thread().recorder
        with unobserved():
            if program.is_capturing_graph():
                return run()
            method_output.stop_waiting()
            self._session.run_late_check()
            graph = Graph(roots, program)
            trained, models = self._models_in(graph)
            self._before_backward(graph, trained)
            if recorder.trace is None:
                result = run()
            else:
                # A signal handler's exception would meet the trace's hooks, and Paddle would make it an OSError.
                with defer_signals(), observing(recorder.trace.observer_for_backward()):
                    result = recorder.trace.on_backward(run, roots, seeds, retain_graph)
            try:
                if graph.has_gaps:  # another thread may have begun to train a model meanwhile
                    trained, models = self._models_in(graph)
                if models:
                    check = BackwardCheck.seal(
                        program,
                        graph,
                        roots,
                        seeds,
                        models=models,
                        trained=trained,
                        retains_graph=retain_graph,
                        failed_call=self._take_failed_call(graph.entries),
                        sync=self._session.ranks.sync_for_backward(models, trained, graph.entries),
                    )
                    self._run_or_defer(check)
                elif retain_graph:
                    recorder.tape.after_backward(())
                else:
                    recorder.tape.after_backward(graph.entries)
            finally:
                self._end_step(recorder, trained)
        self._after_step(trained)
        return result

    def _models_in(self, graph: Graph) -> tuple[list[WatchedModel], list[WatchedModel]]:
        """List the models whose gradients may change, and then those together with the ones whose state may have."""
        program = self._program
        if graph.has_gaps:
            free = [model.inventory for model in program.models_free_here()]
            models = program.models_of([*graph.inventories, *free])
            return [model for model in program.models.values() if model in models], models
        trained = program.models_of(graph.inventories)
        return trained, program.models_of([*graph.inventories, *program.thread().undo.unchecked])

    def _before_backward(self, graph: Graph, trained: list[WatchedModel]) -> None:
        session = self._session
        program = self._program
        for inventory in graph.inventories:
            inventory.note_use()
        with suppress_internal_errors("recorder"):
            for model in trained:
                program.registry.refresh_if_stale(model.inventory)
                if model.inventory.calls == 0:  # its weights are used with no layer call
                    session.queue_weights_check(model)
                session.join_ranks(model)
                if model.trained_steps == 0 and not session.ranks.exist:  # only an update shows how fleet shards
                    program.optimizers.match_named(model)
            program.gradients.clear_stale(_weights_in(graph, trained))
            program.gradients.remove_placeholders(_weights_in(graph, trained))
            program.optimizers.before_backward()
            if program.gradients.may_skip and not session.ranks.vote_at_update(trained):
                program.thread().undo.save_gradients(list(_weights_in(graph, trained)))
        for model in trained:
            model.begin_backward()
            if model.trained_steps == 0:
                model.baseline.note_inputs(external_tensors(ancestors(graph.roots)))
        note_phase(trained, BACKWARD)

    def _take_failed_call(self, entries: Sequence[Entry]) -> CheckResult | None:
        """Return the fault of the first call that raised on NaN, and that one of these entries has replaced."""
        queue = self._session.queue
        if not queue.has_any(Until.BACKWARD):
            return None
        failed_calls = []
        for entry in entries:
            failed_calls += queue.take_all(Until.BACKWARD, entry)
        if failed_calls:
            return failed_calls[0]
        return None

    def _run_or_defer(self, check: BackwardCheck) -> None:
        __tracebackhide__ = True
        thread = self._program.thread()
        if check.sync.waits_for_vote:  # nothing can be decided before then, so there is no need to wait for the device
            self._session.queue.defer(check, Until.SCANS_FINISH, check.models[0])
            thread.recorder.hand_over_trace()
        elif self._may_wait_for_update(check):
            self._session.queue.defer(check, Until.UPDATE, thread)
            thread.recorder.hand_over_trace()
            for model in check.models:
                model.note_training_in(thread)
        else:
            self._session.run_in_order(check)

    def _may_wait_for_update(self, check: BackwardCheck) -> bool:
        thread = self._program.thread()
        if check.sync.is_sync_point or check.failed_call is not None:
            return False
        if thread.is_updating or thread.recorder.running is not None:
            return False
        return all(model.stops_late and not model.inventory.was_called_elsewhere for model in check.models)

    def _end_step(self, recorder: Recorder, trained: list[WatchedModel]) -> None:
        for model in trained:
            model.end_backward()
        self._program.count_step()
        note_phase(trained, IDLE)
        recorder.end_step()
        self._program.tracing.renew(recorder)

    def after_grad(self, inputs: list[Tensor], results: list[Tensor | None]) -> None:
        """Check those results of `paddle.grad` that are gradients of watched weights."""
        __tracebackhide__ = True
        program = self._program
        thread = program.thread()
        weights = []
        gradients = []
        for tensor, gradient in zip(inputs, results):
            if gradient is not None and program.registry.slot_of(tensor) is not None:
                weights.append(tensor)
                gradients.append(gradient)
        if not weights:
            return
        backward_entries = ancestors([thread.recorder.tape.source_of(gradients[0])])
        if any(entry.scaling for entry in backward_entries):  # scaled gradients may overflow by design
            return
        owners = program.registry.owners_of(weights)
        for model in program.models_of(owners):
            model.note_new_gradients()
        models = program.models_of([*owners, *thread.undo.unchecked])
        check = GradCheck.seal(program, models, weights, gradients, backward_entries)
        try:
            self._session.run_in_order(check)
        finally:
            thread.recorder.end_step()
            program.tracing.renew(thread.recorder)


def _weights_in(graph: Graph, trained: Sequence[WatchedModel]) -> Iterator[Tensor]:
    """Yield the weights whose gradients the backward may change."""
    yield from graph.unwatched_weights
    for model in trained:
        _, trainable = model.inventory.trainable()
        yield from trainable

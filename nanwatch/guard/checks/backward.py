"""Checks the loss, the gradients and the running statistics when a backward call has ended."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Sequence

from ...capture.clock import clock
from ...capture.record import ScanGroup, Scans, TensorRole, Trigger
from ...capture.recorder import Recorder
from ...capture.tape import ExternalTensor, ancestors
from ...core.arrays import Counts
from ...diagnose.diagnosis import diagnose
from ...diagnose.incident import Harm
from ...framework import optimizers, tensors
from ...framework.tensors import Tensor
from ...messages import say
from ...report.notices import suppress_internal_errors
from .. import scan_groups
from ..graph import Graph
from ..harm import harm_in
from ..loss_scale import overflows_of
from ..model import WatchedModel
from ..program import Program
from ..recovery import finite_blow_up
from .check import CheckResult, Sync
from .step import StepCheck

_THE_LOSS = say("harm.loss")


@dataclass(frozen=True, eq=False)
class BackwardCheck(StepCheck):
    """The check of a whole step, up to its gradients."""

    trained: Sequence[WatchedModel] = ()  # those of the models whose gradients may have changed
    sealed_at: int = 0  # on the tape's clock
    tick: int = 0  # how many backward calls the process had ended before this one
    scaler: Any = None
    retains_graph: bool = False  # another backward may run through the same entries
    was_called_elsewhere: bool = False  # see `spans_threads`
    # In a pipeline.
    received: Sequence[Tensor] = ()  # the inputs that came from another rank, and take gradients
    sent: Sequence[Scans] = ()  # of the roots that went to another rank

    @classmethod
    def seal(
        cls,
        program: Program,
        graph: Graph,
        roots: list[Tensor],
        seeds: list[Tensor | None],
        *,
        models: list[WatchedModel],
        trained: list[WatchedModel],
        retains_graph: bool,
        failed_call: CheckResult | None,
        sync: Sync,
    ) -> BackwardCheck:
        """Queue the scans of a backward that has just run from `roots`."""
        recorder = program.thread().recorder
        sent = recorder.take_sent(graph.roots)
        groups = []
        scaler = None
        if graph.scalings:
            scaler = graph.scalings[-1].scaler
            groups.append(ScanGroup(TensorRole.MEASURED, [optimizers.scale_of(scaler)]))
        losses = _loss_group(graph, roots, recorder)
        if not sent and _descends_from_a_watched_model(graph):
            groups.append(losses)
        groups += scan_groups.changed_by_calls(models, recorder.calls)
        parameters = list(graph.unwatched_weights)
        for model in trained:
            slots, trainable = model.inventory.trainable()
            groups.append(scan_groups.gradients(model.inventory, slots, trainable))
            parameters += trainable
        groups += _gradients_sent_back(graph)
        return cls(
            program=program,
            models=models,
            record=recorder.seal(Trigger.BACKWARD, groups, graph.roots, seeds),
            step=models[0].step,
            parameters=parameters,
            backward_entries=graph.entries,
            sync=sync,
            failed_call=failed_call,
            trained=trained,
            sealed_at=next(clock),
            tick=program.steps.count,
            scaler=scaler,
            retains_graph=retains_graph,
            was_called_elsewhere=graph.spans_threads,
            received=graph.received,
            sent=sent,
        )

    @property
    def spans_threads(self) -> bool:
        return self.was_called_elsewhere

    def find_harm(self) -> CheckResult:
        if self._was_rolled_back:
            self.record.scans.read()
            return CheckResult(self, [])
        scale = None
        if self.scaler is not None:
            scale = self._scalar(TensorRole.MEASURED)
            for model in self.trained:
                model.snapshots.note_loss_scale(self.scaler, scale)
        with suppress_internal_errors("journal"):
            self._write_journal_rows(scale)
        self.forget_finite_state()

        sent = []
        for scans in self.sent:
            sent += harm_in(scans)
        harms = []
        for harm in harm_in(self.record.scans):
            if harm.role is TensorRole.SENT_BACK:
                sent.append(harm)
            elif not self.is_allowed(harm):
                harms.append(harm)
        result = CheckResult(self, harms, sent=sent)
        if scale is not None:
            result = self._without_scaler_overflow(result, scale)
        return self._with_due_rollback(self.with_failed_call(result))

    @property
    def _was_rolled_back(self) -> bool:
        """Whether a rollback has dropped this step while its check waited."""
        return any(model.rollbacks.last_at > self.sealed_at for model in self.trained)

    def _with_due_rollback(self, result: CheckResult) -> CheckResult:
        """Give the result the fault that a model waits to be rolled back for. It explains any harm in this step."""
        for model in self.trained:
            diagnosis = model.rollbacks.due
            if diagnosis is not None:
                if diagnosis.fault.is_finite:
                    diagnosis.fault.step = self.step_of(model)
                stand_in = Harm(TensorRole.LOSS, _THE_LOSS, None, Counts(), 0.0, inventory=model.inventory)
                return dataclasses.replace(result, harms=[stand_in, *result.harms], diagnosis=diagnosis)
        return result

    def _scalar(self, role: TensorRole) -> float:
        """Return the value of the first scanned tensor with this role, or NaN if there is none."""
        scans = self.record.scans
        for group, readings in zip(scans.groups, scans.read()):
            if group.role is role:
                return readings.as_number(0)
        return math.nan

    def _write_journal_rows(self, scale: float | None) -> None:
        scans = self.record.scans
        all_readings = scans.read()  # this also gives each call the readings of its layers
        for model in self.models:
            has_taken_part = False
            for entry in self.backward_entries:
                if entry.snapshots and entry.has_called(model.inventory):
                    has_taken_part = True
                    if entry.readings is not None:
                        model.history.add_outputs(entry.readings, is_alone=len(entry.snapshots) == 1)
            for group, readings in zip(scans.groups, all_readings):
                if group.role is TensorRole.GRADIENT and group.inventory is model.inventory:
                    has_taken_part = True
                    model.history.add_gradients(group.slots, readings, scale)
            if has_taken_part:
                model.history.end_row(self.step_of(model), self._scalar(TensorRole.LOSS), scale)

    def _without_scaler_overflow(self, result: CheckResult, scale: float) -> CheckResult:
        """Leave non-finite gradients under a finite loss to the GradScaler, until it is clear that no scale helps."""
        if any(harm.role is not TensorRole.GRADIENT for harm in result.harms):
            return result
        overflows = overflows_of(self.scaler)
        if not result.harms:
            overflows.note_healthy(scale)
            return result
        reason = overflows.note_overflow(scale, self.program.updates, optimizers.overflows_per_decrease(self.scaler))
        if reason is None:
            return dataclasses.replace(result, harms=[], has_overflow=True)
        return dataclasses.replace(result, notes=[reason])

    def explain(self, result: CheckResult) -> CheckResult | None:
        if result.partners is None and not result.sent:
            return super().explain(result)
        # The step has talked to other ranks, so it is replayed only once. Harm from forward is nearest to the cause.
        from_forward = [harm for harm in result.harms if not harm.is_from_backward]
        diagnosis = diagnose(self.incident(from_forward or result.harms, result.partners))
        return self.unless_weights_explain(result.diagnosed(diagnosis))

    def accept(self, result: CheckResult) -> None:
        self.move_undo_point(result.harms)
        if self.sync.waits_for_vote and result.harms:
            return
        if not self.sync.waits_for_vote:
            for model in self.models:
                model.note_clean_step()
        for model in self.trained:
            model.allowances.note_clean_backward()
        with suppress_internal_errors("search for swallowed NaN"):
            self.learn_from_healthy(self.backward_entries, was_trained_on=True)
        with suppress_internal_errors("journal"):
            for model in self.models:
                blow_up = model.history.accept_row(self.tick)
                if blow_up is not None and model in self.trained:
                    finite_blow_up.respond_to(blow_up, self.program, model)

    def move_undo_point(self, harms: Sequence[Harm]) -> None:
        self.program.thread().undo.keep_gradients(self.parameters)
        self.let_step_stand(harms, self.sealed_at)

    def drop_gradients(self) -> None:
        # A later all-reduce needs each gradient's buffer to be there.
        keep_buffers = self.sync.has_other_ranks and not self.sync.is_sync_point
        self.program.thread().undo.undo_backward(self.parameters, keep_buffers)

    def release(self, keep_entries: bool = False, keep_trace: bool = False) -> None:
        backward_entries = self.backward_entries
        if keep_entries or self.retains_graph:
            backward_entries = ()
        trace = self.record.trace
        if keep_trace:
            trace = None
        self.program.thread().recorder.release_step(backward_entries, trace)


def _loss_group(graph: Graph, roots: list[Tensor], recorder: Recorder) -> ScanGroup:
    if graph.scalings:
        # A scaled loss may overflow by design. What counts is the loss before scaling.
        losses = [scaling.loss for scaling in graph.scalings]
        sources = [scaling.source for scaling in graph.scalings]
    elif recorder.trace is None:
        # Freeing the graph takes long and must not wait for a late check, so only the values are kept.
        losses = [recorder.tape.value_of(source, root) for source, root in zip(graph.roots, roots)]
        sources = graph.roots
    else:
        losses = roots
        sources = graph.roots
    return ScanGroup(TensorRole.LOSS, losses, names=[_THE_LOSS] * len(losses), sources=sources)


def _descends_from_a_watched_model(graph: Graph) -> bool:
    """Return whether the roots descend from a watched model, if only by its values and not through gradients."""
    return bool(graph.inventories) or any(entry.snapshots for entry in ancestors(graph.roots))


def _gradients_sent_back(graph: Graph) -> list[ScanGroup]:
    """List the gradients that go back to the previous stage of a pipeline."""
    groups = []
    for tensor in graph.received:
        gradient = tensors.gradient_of(tensor)
        if gradient is not None:
            names = [say("harm.sent_back")]
            groups.append(ScanGroup(TensorRole.SENT_BACK, [gradient], names=names, sources=[ExternalTensor(tensor)]))
    return groups

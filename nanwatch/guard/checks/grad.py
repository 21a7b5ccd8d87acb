"""Checks the gradients of weights that `paddle.grad` has returned. They can do the same harm as those of a backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ...capture.clock import clock
from ...capture.record import ScanGroup, TensorRole, Trigger
from ...capture.tape import Entry
from ...diagnose.incident import Harm
from ...framework.tensors import Tensor
from .. import scan_groups
from ..model import WatchedModel
from ..program import Program
from .check import CheckResult
from .step import StepCheck


@dataclass(frozen=True, eq=False)
class GradCheck(StepCheck):
    """The check of a step whose gradients the program holds itself, so that it cannot be skipped."""

    sealed_at: int = 0  # on the tape's clock

    @classmethod
    def seal(
        cls,
        program: Program,
        models: list[WatchedModel],
        weights: list[Tensor],
        gradients: list[Tensor],
        backward_entries: Sequence[Entry],
    ) -> GradCheck:
        """Queue the scans of the gradients and of the running statistics."""
        recorder = program.thread().recorder
        slots = [program.registry.slot_of(weight) for weight in weights]
        sources = [recorder.tape.source_of(gradient) for gradient in gradients]
        groups = [ScanGroup(TensorRole.GRADIENT, gradients, None, slots, sources=sources)]
        groups += scan_groups.changed_by_calls(models)
        record = recorder.seal(Trigger.GRAD, groups, sources)
        return cls(
            program,
            models,
            record,
            models[0].step,
            parameters=weights,
            backward_entries=backward_entries,
            sealed_at=next(clock),
        )

    def accept(self, result: CheckResult) -> None:
        self.move_undo_point(result.harms)
        for model in self.models:
            model.note_clean_step()

    def move_undo_point(self, harms: Sequence[Harm]) -> None:
        self.let_step_stand(harms, self.sealed_at)

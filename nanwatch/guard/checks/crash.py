"""Checks the step that an exception has cut short. A metric, or the user's own check, may have met a NaN first."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import FrameType
from typing import Sequence

from ...capture.record import ScanGroup, Scans, TensorRole, Trigger
from ...diagnose.diagnosis import diagnose
from ...diagnose.incident import Harm
from ...framework import tensors
from ...framework.tensors import Tensor
from ...messages import say
from ..harm import harm_in
from ..model import WatchedModel
from ..program import Program
from ..undo.undone import Undone
from .check import Check, CheckResult, state_record

_MAX_RESULTS = 16
_MAX_FRAMES = 8


@dataclass(frozen=True, eq=False)
class CrashCheck(Check):
    """The search for a harmful value before an exception. It changes nothing, since the exception ends the step."""

    traceback: Sequence[FrameType] = ()  # innermost first
    notes: Sequence[str] = ()  # for the report
    is_exit: bool = False  # the exception is SystemExit, which may well be a healthy end
    earlier: CheckResult | None = None  # of a check that was still waiting; then there is nothing else to scan

    @classmethod
    def seal(
        cls, program: Program, model: WatchedModel, traceback: Sequence[FrameType], notes: Sequence[str], is_exit: bool
    ) -> CrashCheck | None:
        """Queue the scans of the open step's results. Return None if the last call was not of this model."""
        recorder = program.thread().recorder
        call = recorder.last_call
        if call is None or not call.has_called(model.inventory):
            return None
        alive = [(tensor, taped) for tensor, taped in recorder.tape.alive() if taped.entry.time >= call.time]
        results = []
        sources = []
        for tensor, taped in alive[:_MAX_RESULTS]:
            looks_like_a_loss = taped.is_differentiable and math.prod(tensor.shape) == 1
            if looks_like_a_loss or not is_exit:
                results.append(tensor)
                sources.append(taped)
        group = ScanGroup(TensorRole.LOSS, results, names=[say("harm.result")] * len(results), sources=sources)
        record = recorder.seal(Trigger.CRASH, [group], calls=[*recorder.calls, call])
        return cls(program, [model], record, model.step, traceback=traceback, notes=notes, is_exit=is_exit)

    @classmethod
    def of_earlier(
        cls, earlier: CheckResult, model: WatchedModel, traceback: Sequence[FrameType], notes: Sequence[str]
    ) -> CrashCheck:
        """Make the check that reports the harm of another, which the exception has kept from its turn."""
        program = earlier.check.program
        record = state_record(Trigger.CRASH, program, [])
        return cls(program, [model], record, model.step, traceback=traceback, notes=notes, earlier=earlier)

    def frames(self) -> Sequence[FrameType]:
        return self.traceback or super().frames()

    def find_harm(self) -> CheckResult:
        if self.earlier is not None:
            return CheckResult(self, self.earlier.harms, [*self.notes, *self.earlier.notes])
        harms = harm_in(self.record.scans)
        if not harms and not self.is_exit:
            harms = self._bad_local_variable() or self._bad_layer_output()
        return CheckResult(self, harms, self.notes)

    def _bad_local_variable(self) -> list[Harm]:
        """Look among the variables of the code that raised, if that was inside the model."""
        if self.record.calls[-1].is_finished:
            return []
        variables = []
        for frame in self.traceback[:_MAX_FRAMES]:
            for value in list(frame.f_locals.values()):
                if isinstance(value, Tensor) and tensors.has_memory(value):
                    variables.append(value)
        group = ScanGroup(TensorRole.LOSS, variables, names=[say("harm.raising_code")] * len(variables))
        return harm_in(Scans([group]))[:1]

    def _bad_layer_output(self) -> list[Harm]:
        allowances = self.models[0].allowances
        for call in self.record.calls:
            if call.readings is None:
                continue
            for layer, counts in call.readings.flagged():
                if counts.nan or not allowances.is_usually_non_finite(layer):
                    return [Harm(TensorRole.LOSS, say("harm.layer_output"), None, counts, 0.0)]
        return []

    def diagnose(self, result: CheckResult) -> CheckResult | None:
        """Diagnose the harm. The value may be a harmless mask, so a diagnosis that fails gives no fault here."""
        if self.earlier is not None:
            earlier = self.earlier.diagnose()
            if earlier is None or earlier.diagnosis is None:
                return None
            return CheckResult(earlier.check, earlier.harms, result.notes, diagnosis=earlier.diagnosis)
        diagnosis = diagnose(self.incident(result.harms))
        if diagnosis.is_intended:
            return None
        diagnosis.fault.training = self.record.calls[-1].is_training
        return result.diagnosed(diagnosis)

    def undo_for_stop(self, harms: Sequence[Harm]) -> Undone:
        """Undo nothing. The rescue checkpoint needs the open step as it is."""
        return Undone()

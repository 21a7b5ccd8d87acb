"""Checks the weights and the optimizers' state after they were built, loaded, written to or updated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ...capture.record import ScanGroup, TensorRole, Trigger
from ...capture.tape import Entry
from ...diagnose.diagnosis import diagnose_written_state
from ...diagnose.incident import Harm
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework import tensors
from ...messages import say
from ..model import WatchedModel
from ..program import Program
from ..undo.state import nothing_harmed
from ..undo.undone import Undone
from .check import Check, CheckResult, state_record


@dataclass(frozen=True, eq=False)
class WeightsCheck(Check):
    """The check of one model's state after a write."""

    write: WeightWrite = WeightWrite(WriteKind.UNSEEN, 0)
    optimizer_load: WeightWrite | None = None  # what filled the state of an optimizer that has not been used since

    @classmethod
    def seal(
        cls,
        program: Program,
        model: WatchedModel,
        groups: Sequence[ScanGroup],
        write: WeightWrite,
        optimizer_load: WeightWrite | None = None,
    ) -> WeightsCheck:
        """Queue the scans of the groups."""
        record = state_record(Trigger.WEIGHTS, program, groups)
        return cls(program, [model], record, model.step, write=write, optimizer_load=optimizer_load)

    @property
    def is_state_set_by_program(self) -> bool:
        return self.write.kind is not WriteKind.UPDATED

    def find_harm(self) -> CheckResult:
        (model,) = self.models
        if self.write.kind is WriteKind.LOADED or not model.baseline.has_peaks:
            model.baseline.note_weights(self.record.scans.groups, self.record.scans.read())
        self._note_trained_weights(model)
        result = super().find_harm()
        # Under "warn", the update after a reported fault goes wrong too. That is no news.
        if self.write.kind is WriteKind.UPDATED and model.allowances.expects_bad_update:
            for harm in result.harms:
                model.allowances.let_pass(harm)
            return result.with_harms([])
        return result

    def _note_trained_weights(self, model: WatchedModel) -> None:
        scans = self.record.scans
        for group, readings in zip(scans.groups, scans.read()):
            if group.role is TensorRole.WEIGHT and group.slots:
                model.history.blow_ups.note_weights(group.slots, readings.peaks)

    def explain(self, result: CheckResult) -> CheckResult | None:
        result = still_non_finite(result)
        if not result.harms:
            return None
        return blame_write(result, self.write, self.optimizer_load)

    def undo(self, harms: Sequence[Harm]) -> Undone:
        """Undo the calls that have used the bad weights since. The weights themselves have no copy."""
        (model,) = self.models
        undone = self.undo_entries(self.calls_to_undo(), {model: nothing_harmed})
        model.note_write(WeightWrite(WriteKind.REPORTED, model.step))  # to be reported again, if the run goes on
        return undone

    def calls_to_undo(self) -> Sequence[Entry]:
        return self.program.thread().recorder.calls


@dataclass(frozen=True, eq=False)
class AllStateCheck(WeightsCheck):
    """The check of all of a model's state before a save and at the end of a watch, whether or not a write was seen."""

    @property
    def is_last_chance(self) -> bool:
        return True

    def is_allowed(self, harm: Harm) -> bool:
        """Do not stop the run again for what has stopped it once."""
        return self.models[0].allowances.has_stopped_for(harm.name) or super().is_allowed(harm)

    def calls_to_undo(self) -> Sequence[Entry]:
        """Undo no call. The open ones have just been found clean, and may have come before the write."""
        return ()

    def describe_bad_weights(self) -> str:
        return say("state.still_there")


def still_non_finite(result: CheckResult) -> CheckResult:
    """Drop the harm that an undo or the program has repaired since the scan."""
    return result.with_harms(harm for harm in result.harms if tensors.to_host(harm.tensor).bad().any())


def blame_write(result: CheckResult, write: WeightWrite, optimizer_load: WeightWrite | None) -> CheckResult:
    """Diagnose non-finite weights or optimizer state. Optimizer state that no update has used came from its load."""
    is_optimizer_state = result.harms[0].slot is None
    if is_optimizer_state and optimizer_load is not None:
        write = optimizer_load
    return result.diagnosed(diagnose_written_state(result.check.incident(result.harms), write))

"""Checks state that is about to be written to a file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ...capture.record import ScanGroup, Trigger
from ...core.sites import user_site
from ...diagnose.diagnosis import diagnose_state
from ...diagnose.incident import Harm
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...fault import Fault
from ...messages import say
from ...report.notices import suppress_internal_errors
from ..harm import harm_in
from ..model import WatchedModel
from ..program import Program
from ..undo.undone import Undone
from .check import Check, CheckResult, state_record


@dataclass(frozen=True, eq=False)
class SaveCheck(Check):
    """The check of a checkpoint's content. That may be a copy, so it says nothing of the model itself."""

    path: str | None = None  # None for a stream

    @classmethod
    def seal(
        cls, program: Program, models: list[WatchedModel], groups: Sequence[ScanGroup], path: str | None
    ) -> SaveCheck:
        """Queue the scans of the groups."""
        record = state_record(Trigger.SAVE, program, groups)
        return cls(program, models, record, models[0].step, user_site(), path=path)

    def find_harm(self) -> CheckResult:
        harms = [harm for harm in harm_in(self.record.scans) if not self.is_allowed(harm)]
        return CheckResult(self, harms)

    def is_allowed(self, harm: Harm) -> bool:
        return self.model_of(harm.inventory).allowances.covers_saved(harm)

    def explain(self, result: CheckResult) -> CheckResult:
        write = WeightWrite(WriteKind.WRITTEN, self.step, self.site)
        diagnosis = diagnose_state(self.incident(result.harms[:1]), write)
        if self.path is None:
            diagnosis.fault.harm = say("harm.stream")
        else:
            diagnosis.fault.harm = say("harm.save", path=self.path)
        if self.model_of(result.harms[0].inventory).allowances.has_passed_harm:
            diagnosis.fault.cause.why = say("why.passed_earlier")
            diagnosis.fault.advice = say("advice.first_fault")
        return result.diagnosed(diagnosis)

    def let_pass(self, harms: Sequence[Harm]) -> None:
        """Let the save go ahead, once the clean checkpoint that it would replace has been copied."""
        if self.path is None:
            return
        with suppress_internal_errors("copy of a checkpoint"):
            for file, copy in self.program.clean_copies.keep_before_saving(self.path).items():
                for model in self.models:
                    model.history.note_replaced_checkpoint(file, copy)

    def describe_passing(self, fault: Fault, harms: Sequence[Harm]) -> str:
        """Say that the save goes ahead. The fault's last checkpoint is now the copy that `let_pass` made, if any."""
        model = self.model_of(harms[0].inventory)
        fault.last_checkpoint = model.history.last_checkpoint()
        return say("state.saved_anyway")

    def undo_for_stop(self, harms: Sequence[Harm]) -> Undone:
        """Undo nothing, since the save has not begun."""
        return Undone()

    def describe_state(self, fault: Fault, undone: Undone) -> str:
        return say("state.not_saved")

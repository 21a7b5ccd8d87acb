"""Checks the running statistics after calls that no backward has followed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ...capture.record import Trigger
from ...diagnose.incident import Harm
from .. import scan_groups
from ..model import WatchedModel
from ..program import Program
from .step import StepCheck


@dataclass(frozen=True, eq=False)
class CallsCheck(StepCheck):
    """The check when calls have piled up, or when the program saves or ends before their backward."""

    @classmethod
    def seal(cls, program: Program, models: list[WatchedModel]) -> CallsCheck:
        """Queue the scans of the state that the open calls may have changed."""
        thread = program.thread()
        groups = scan_groups.unchecked_after_calls(models, thread.recorder.calls, thread.undo)
        record = thread.recorder.seal(Trigger.CALLS, groups)
        return cls(program, models, record, models[0].step)

    def move_undo_point(self, harms: Sequence[Harm]) -> None:
        self.program.thread().undo.after_clean_calls(model.inventory for model in self.models)

"""Checks the output of a call that no backward need follow. With no loss, the output stands in for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

from ...capture.record import ScanGroup, TensorRole, Trigger
from ...capture.recorder import is_handed_back
from ...capture.tape import OBJECT_LEVELS, Entry, ExternalTensor
from ...core.sites import user_site
from ...core.trees import named_leaves
from ...diagnose.incident import Harm
from ...diagnose.intent import meant_infinities
from ...diagnose.swallowed import may_mask_nan
from ...framework.tensors import Tensor
from ...messages import say
from ...report.notices import suppress_internal_errors, warn
from .. import scan_groups
from ..model import WatchedModel
from ..program import Program
from .check import CheckResult
from .step import StepCheck


@dataclass(frozen=True, eq=False)
class EvaluationCheck(StepCheck):
    """The check of a result that the program is about to be given."""

    # Set if the called layer is only a part of the model. Returns whether a method of the model has called it, and
    # has that method's result checked instead.
    wait_for_method: Callable[[], bool] | None = None

    @classmethod
    def seal(
        cls,
        program: Program,
        models: list[WatchedModel],
        call: Entry | None,
        result: Any,
        failed_call: CheckResult | None,
        wait_for_method: Callable[[], bool] | None,
    ) -> EvaluationCheck:
        """Queue the scans of a call's result. Without `call`, it is the result of a method that is no layer call."""
        recorder = program.thread().recorder
        outputs = {}
        for path, tensor in named_leaves(result, Tensor, "", OBJECT_LEVELS):
            if call is None or not is_handed_back(call, tensor):
                outputs[path] = tensor
        tensors = list(outputs.values())
        sources = [recorder.tape.taped_tensor_of(tensor) or ExternalTensor(tensor) for tensor in tensors]
        groups = [ScanGroup(TensorRole.OUTPUT, tensors, models[0].inventory, names=list(outputs), sources=sources)]

        calls = list(recorder.calls)
        if call is None:
            site = user_site()
            groups += scan_groups.changed_by_calls(models)
        else:
            site = call.site
            calls.append(call)
            if any(snapshot.may_change for snapshot in call.snapshots):
                groups += scan_groups.unchecked_after_calls(models, [call], program.thread().undo)
        record = recorder.seal(Trigger.EVALUATION, groups, sources, calls=calls)
        return cls(
            program, models, record, models[0].step, site, failed_call=failed_call, wait_for_method=wait_for_method
        )

    def find_harm(self) -> CheckResult:
        result = super().find_harm()
        has_bad_output = any(harm.role is TensorRole.OUTPUT for harm in result.harms)
        if has_bad_output and self.wait_for_method is not None and self.wait_for_method():
            result = result.with_harms(harm for harm in result.harms if harm.role is not TensorRole.OUTPUT)
        return self.with_failed_call(result)

    def explain(self, result: CheckResult) -> CheckResult | None:
        diagnosed = super().explain(result)
        if diagnosed is not None:
            diagnosed.fault.training = False
        return diagnosed

    def accept(self, result: CheckResult) -> None:
        self.move_undo_point(result.harms)
        with suppress_internal_errors("search for swallowed NaN"):
            model = self.models[0]
            trace = self.record.trace
            if trace is not None:
                model.allowances.learn_infinities(meant_infinities(trace))
                model.allowances.learn_masking(may_mask_nan(trace))
            if not model.allowances.has_passed_harm:
                self.warn_of_swallowed_nans(model)
                self._warn_of_lost_nan(model)
            self.learn_from_healthy(self.record.calls[-1:], was_trained_on=False)

    def _warn_of_lost_nan(self, model: WatchedModel) -> None:
        """Warn if a layer gave NaN and the result has none. The call was not traced, so the op is not known."""
        if self.record.trace is not None or not self.record.calls or not self.is_all_finite():
            return
        outputs = self.record.calls[-1].readings
        if outputs is None:
            return
        layers = [outputs.layers[index] for index, counts in sorted(outputs.readings.bad.items()) if counts.nan]
        if layers and model.allowances.is_lost_by_accident(layers[0]):
            warn(say("swallowed.untraced", layer=layers[0].name, site=self.site))
            for layer in layers:
                model.allowances.stop_following(layer)

    def move_undo_point(self, harms: Sequence[Harm]) -> None:
        self.program.thread().undo.after_clean_calls(model.inventory for model in self.models)

    def is_all_finite(self) -> bool:
        """Return whether the scans found nothing at all, not even a value that is allowed."""
        return not any(readings.bad for readings in self.record.scans.read())

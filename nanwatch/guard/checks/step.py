"""Holds what the checks of a step's own work share: backward, `paddle.grad`, evaluation, and calls alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ...capture.inventory import TensorSlot
from ...capture.record import Scans, TensorRole
from ...capture.tape import Entry
from ...diagnose.diagnosis import diagnose, diagnose_state
from ...diagnose.incident import Diagnosis, Harm
from ...diagnose.swallowed import swallowed_nans
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework import tensors
from ...report.notices import warn
from .. import scan_groups
from ..allowances import may_start_so
from ..harm import harm_in
from ..model import WatchedModel
from . import masks
from .check import Check, CheckResult

_ROLES_OF_MASKS = (TensorRole.OUTPUT, TensorRole.STATE)  # only these may hold an infinity that the program means


@dataclass(frozen=True, eq=False)
class StepCheck(Check):
    """A check whose harm was made by ops that a replay can run again."""

    failed_call: CheckResult | None = None  # the fault of a call that raised on NaN, and that was then run again

    def with_failed_call(self, result: CheckResult) -> CheckResult:
        """Give the result the fault of the failed call, if there is one. The call that replaced it shows nothing."""
        if self.failed_call is None:
            return result
        return dataclasses.replace(result, harms=self.failed_call.harms, diagnosis=self.failed_call.diagnosis)

    def explain(self, result: CheckResult) -> CheckResult | None:
        """Diagnose the harm, unless all of it turns out to be infinities that the program means."""
        result = result.with_harms(map(self._with_source, result.harms))
        result, older_infinities = self._compare_with_earlier_state(result)
        for harm in older_infinities:
            diagnosis = self._overflow_between_steps(harm)
            if diagnosis is not None:
                return result.diagnosed(diagnosis)
            self.model_of(harm.inventory).allowances.accept(harm)
            result = result.with_harms(other for other in result.harms if other is not harm)

        gradients = [harm for harm in result.harms if harm.role is TensorRole.GRADIENT]
        others = [harm for harm in result.harms if harm.role is not TensorRole.GRADIENT]
        diagnosis = self._diagnose_unless_meant(others, result) or self._diagnose_unless_meant(gradients, result)
        if diagnosis is None:
            return None
        return self.unless_weights_explain(result.diagnosed(diagnosis))

    def _with_source(self, harm: Harm) -> Harm:
        """Find the op behind a buffer that the program has bound to an op's result."""
        if harm.role is not TensorRole.STATE:
            return harm
        return dataclasses.replace(harm, source=self.record.tape.taped_tensor_of(harm.tensor))

    def _compare_with_earlier_state(self, result: CheckResult) -> tuple[CheckResult, list[Harm]]:
        """Mark the elements of the state that the step made non-finite, and list the infinities that are older."""
        entries = self.own_entries(result.harms) or self.record.calls
        harms = []
        older_infinities = []
        for harm in result.harms:
            if harm.role is TensorRole.STATE and harm.slot is not None and harm.inventory is not None:
                new_elements, is_known = self._new_elements(harm, harm.slot, entries)
                if new_elements is not None:
                    harm = dataclasses.replace(harm, mask=new_elements)
                elif is_known and may_start_so(harm):
                    older_infinities.append(harm)
            harms.append(harm)
        return result.with_harms(harms), older_infinities

    def _new_elements(self, harm: Harm, slot: TensorSlot, entries: Sequence[Entry]) -> tuple[np.ndarray | None, bool]:
        """Return the elements that were finite before the entries, if any, and whether the earlier values are known."""
        now = tensors.to_host(harm.tensor)
        before = None
        with self.program.thread().undo.peek_before(slot.layer.inventory, entries) as copies:
            if slot.fetch() is not None:
                before = tensors.to_host(slot.fetch())
        is_known = not any(slot is uncopied for saved in copies for uncopied in saved.uncopied)
        if before is None or before.data.shape != now.data.shape:
            return None, is_known
        new_elements = now.bad() & ~before.bad()
        if new_elements.any():
            return new_elements, is_known
        return None, is_known

    def _overflow_between_steps(self, harm: Harm) -> Diagnosis | None:
        """Diagnose an infinity that was written before the step, if it is an accident.

        Between two steps a program may reset a running minimum to Inf, or take the log of a mask. The run may well be
        healthy, so only the write and the ops behind it are replayed, and none of the user's code.
        """
        write = harm.source or self.record.last_write_to(harm.tensor)
        if write is None or self.model_of(harm.inventory).trained_steps == 0:
            return None
        write_alone = dataclasses.replace(self, record=self.record._replace(calls=(), roots=(), seeds=(), trace=None))
        incident = write_alone.incident([dataclasses.replace(harm, source=write)])
        diagnosis = diagnose(dataclasses.replace(incident, may_be_healthy=True))
        is_mask = harm.counts.only_neginf and diagnosis.fault.verdict == "math"
        if diagnosis.fault.op is None or diagnosis.is_intended or is_mask:
            return None
        return diagnosis

    def _diagnose_unless_meant(self, harms: Sequence[Harm], result: CheckResult) -> Diagnosis | None:
        """Diagnose the harms, unless they are in outputs or buffers, and the program or the user means them."""
        if not harms:
            return None
        if any(harm.role not in _ROLES_OF_MASKS for harm in harms):
            return diagnose(self.incident(harms))
        allowances = self.models[0].allowances
        only_outputs = all(harm.role is TensorRole.OUTPUT for harm in harms)
        signature = masks.signature_of(self, harms)
        if only_outputs and (allowances.is_mask(signature) or masks.begins_in_allowed_layer(self)):
            return None

        parts = masks.by_sign(harms)
        if not masks.are_meant(result, parts, signature):
            diagnosis = diagnose(self.incident(parts))
            only_neginf = all(harm.counts.only_neginf for harm in harms)
            is_unexplained = diagnosis.fault.op is None and diagnosis.fault.verdict == "unknown"
            is_allowed = only_outputs and allowances.names_layer(diagnosis.layer)
            if not (diagnosis.is_intended or is_allowed or (only_neginf and is_unexplained)):
                return diagnosis
            if not any(harm.counts.nan for harm in harms):
                allowances.confirm_mask(signature)
        for harm in harms:
            if harm.role is TensorRole.STATE:
                self.model_of(harm.inventory).allowances.accept(harm)
        return None

    def unless_weights_explain(self, result: CheckResult) -> CheckResult:
        """Blame the weights instead, if any is bad. They explain all that follows, and a write may go unseen."""
        written_by_step = {harm.name for harm in result.harms if harm.role is TensorRole.STATE}
        for model in self.models:
            slots = [slot for slot in model.inventory.parameters if not slot.is_state]
            harms = []
            for harm in harm_in(Scans([scan_groups.local_weights(model, slots)])):
                if harm.name not in written_by_step and not model.allowances.covers_state(harm, is_start=True):
                    harms.append(harm)
            if harms:
                diagnosis = diagnose_state(self.incident(harms), WeightWrite(WriteKind.UNSEEN, self.step))
                return result.with_harms([*result.harms, *harms]).diagnosed(diagnosis)
        return result

    def learn_from_healthy(self, calls: Sequence[Entry], was_trained_on: bool) -> None:
        """Note the non-finite layer outputs that did no harm, and warn of a NaN that was swallowed by accident."""
        trace = self.record.trace
        for call in calls:
            if call.readings is None or not call.readings.readings.bad:
                continue
            model = self.model_of(call.snapshots[0].inventory)
            if model.allowances.has_passed_harm:
                continue
            model.allowances.learn_from_healthy(call, was_trained_on, was_traced=trace is not None)
            self.program.tracing.follow(model)
            self.warn_of_swallowed_nans(model)

    def warn_of_swallowed_nans(self, model: WatchedModel) -> None:
        """Warn once of each op that has swallowed a NaN, if the step was traced."""
        if self.record.trace is None:
            return
        for place, message in swallowed_nans(self.record.trace, self.step, model.allowances.names_layer).items():
            if model.fault_log.note_place(place):
                warn(message)

    def let_step_stand(self, harms: Sequence[Harm], sealed_at: int) -> None:
        """Move the undo point past a whole step. Its update may yet be skipped, and undo it after all."""
        thread = self.program.thread()
        for model in self.models:
            thread.undo.after_clean_step(model.inventory, self.backward_entries, sealed_at)
        if thread.recorder.unwatched.have_state:
            thread.undo.after_clean_step_of_unwatched(self.own_entries(harms))

"""Defines what every check can do, and what a check finds. The defaults suit a check of state alone."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from types import FrameType
from typing import Iterable, NamedTuple, Sequence

from ...capture.inventory import Inventory, bound_tensors
from ...capture.record import ScanGroup, Scans, StepRecord, TensorRole, Trigger
from ...capture.tape import Entry, ExternalTensor, ancestors, external_tensors
from ...core.sites import Site, is_user_frame, stack_frames
from ...diagnose.describe import show_harm
from ...diagnose.incident import Diagnosis, Harm, Incident
from ...fault import Fault
from ...framework.tensors import Tensor
from ...messages import say
from ...replay.partners import Partners
from ...report.notices import suppress_internal_errors
from ...storage.journal import DIAGNOSIS, PASS
from ..harm import harm_in
from ..model import WatchedModel, note_phase
from ..program import Program
from ..run_history import RunHistory
from ..undo.state import StillHarmed
from ..undo.undone import Undone

_MAX_FRAMES = 12
_MAX_NAMES = 3
_LASTING_ROLES = (TensorRole.STATE, TensorRole.WEIGHT, TensorRole.OPTIMIZER)  # kept from step to step


class Sync(NamedTuple):
    """Where a check stands among the ranks of a job. A process that runs alone has all the defaults."""

    has_other_ranks: bool = False
    is_sync_point: bool = False  # every rank is at this trigger now, so they vote here
    waits_for_vote: bool = False  # a backward, after which they next vote at the update
    has_scaler: bool = False  # an update that a GradScaler makes
    update: int | None = None
    micro_batch: int | None = None  # within that update
    number: int = -1  # among the backward calls since the last vote


@dataclass(frozen=True, eq=False)
class Check:
    """The scans that one trigger has queued, and all that was known at that time.

    `Session.run_check` calls `find_harm`, and with no fault `accept`. Otherwise the `Vote` calls `diagnose`, and the
    policy's `Action` calls `let_pass`, or `drop_gradients` and `undo`, or `undo_for_stop`. `release` always comes last.
    """

    program: Program
    models: Sequence[WatchedModel]  # those that took part
    record: StepRecord
    step: int  # `models[0].step` when it was sealed
    site: Site | None = None  # the user's line at the trigger, where a report needs it
    parameters: Sequence[Tensor] = ()  # those whose gradients a skip drops, watched or not
    backward_entries: Sequence[Entry] = ()  # what a backward ran through
    sync: Sync = Sync()

    @property
    def trigger(self) -> Trigger:
        return self.record.trigger

    def model_of(self, inventory: Inventory | None) -> WatchedModel:
        """Return the model with this inventory, or else the first."""
        for model in self.models:
            if model.inventory is inventory:
                return model
        return self.models[0]

    def step_of(self, model: WatchedModel) -> int:
        """Return this step's number as another model counts. Each watch counts from its own start."""
        return self.step + model.step - self.models[0].step

    # What clean means.

    def find_harm(self) -> CheckResult:
        """Wait for the scans, and keep those of the non-finite values that are harm."""
        self.forget_finite_state()
        harms = [harm for harm in harm_in(self.record.scans) if not self.is_allowed(harm)]
        return CheckResult(self, harms)

    def forget_finite_state(self) -> None:
        """Tell each model's allowances which of its tensors are finite now."""
        scans = self.record.scans
        for group, readings in zip(scans.groups, scans.read()):
            if group.role in _LASTING_ROLES:
                self.model_of(group.inventory).allowances.forget_finite(group, readings)

    def is_allowed(self, harm: Harm) -> bool:
        """Return whether a non-finite value is no news: it is meant, or it follows from harm that was let pass.

        The model's allowances remember such a value in its state, to tell when more are added.
        """
        if harm.role is TensorRole.LOSS:
            is_ruined = any(model.allowances.is_ruined for model in self.models)
            return is_ruined or all(model.is_detached for model in self.models)
        model = self.model_of(harm.inventory)
        allowances = model.allowances
        if model.is_detached:
            return True
        if harm.role is TensorRole.GRADIENT:
            return allowances.is_ruined
        if harm.role is TensorRole.OUTPUT:
            return allowances.has_passed_harm or allowances.covers_output(harm.name, harm.counts)
        if allowances.covers_state(harm, is_start=self.is_state_set_by_program):
            return True
        if allowances.is_ruined:
            allowances.let_pass(harm)
            return True
        return False

    @property
    def is_state_set_by_program(self) -> bool:
        """Whether the scanned state is as the program has set it, and not as a step or an update has left it."""
        return False

    def accept(self, result: CheckResult) -> None:
        """Go on from a check that has found no fault."""
        self.move_undo_point(result.harms)

    def move_undo_point(self, harms: Sequence[Harm]) -> None:
        """Let the checked work stand, so that no later undo goes back past it."""

    # How to diagnose.

    def diagnose(self, result: CheckResult) -> CheckResult | None:
        """Return the result with its diagnosis, or None if its harm turns out to be no fault."""
        running = self.models[0].inventory.now[PASS]
        note_phase(self.models, DIAGNOSIS)
        try:
            diagnosed = self._explain_or_describe(result)
        finally:
            note_phase(self.models, running)
        if diagnosed is not None:
            # The diagnosis counts steps as the first model does, and the report as the fault's owner does.
            offset = self.step_of(diagnosed.owner) - self.step
            diagnosed.fault.step = max(0, diagnosed.fault.step + offset)
        return diagnosed

    def _explain_or_describe(self, result: CheckResult) -> CheckResult | None:
        """Call `explain`. Harm has been seen, so if nanwatch itself fails there, the fault must still be reported."""
        with suppress_internal_errors("diagnosis"):
            return self.explain(result)
        # This is reached only if `explain` has raised.
        harm = result.harms[0]
        fault = Fault(self.step, "forward", reason=say("unknown.own_failure"), harm=harm.description)
        show_harm(fault, harm)
        return result.diagnosed(Diagnosis(fault))

    def explain(self, result: CheckResult) -> CheckResult | None:
        """Do the work of `diagnose` for this trigger."""
        raise NotImplementedError

    def frames(self) -> Sequence[FrameType]:
        """List the frames that show where the program is, innermost first."""
        return list(stack_frames())

    def incident(self, harms: Sequence[Harm], partners: Partners | None = None) -> Incident:
        """Gather what a diagnosis of these harms is given."""
        user_frames = [frame for frame in self.frames() if is_user_frame(frame)]
        registry = self.program.registry
        history = RunHistory(self.models, registry, self.record, self.program.optimizers)
        return Incident(self.step, harms, self.record, registry, user_frames[:_MAX_FRAMES], history, partners=partners)

    # How to undo.

    @property
    def is_update_by_hand(self) -> bool:
        """Whether the program is about to update its weights with no optimizer. nanwatch cannot leave that out."""
        return False

    @property
    def is_last_chance(self) -> bool:
        """Whether the program is about to save or to end, so that no fault can wait for a later check."""
        return False

    def let_pass(self, harms: Sequence[Harm]) -> None:
        """Let the run go on with the harm."""
        if self.sync.is_sync_point:  # the bad gradients of another rank reach this one too
            for model in self.models:
                model.allowances.expect_bad_update()
        for harm in harms:
            self.model_of(harm.inventory).allowances.let_pass(harm)
        self.move_undo_point(harms)

    def describe_passing(self, fault: Fault, harms: Sequence[Harm]) -> str:
        """Say what follows from harm that was let pass."""
        only_results = all(harm.role in (TensorRole.OUTPUT, TensorRole.LOSS) for harm in harms)
        if only_results and not fault.training:
            return say("state.evaluation")
        return say("state.unchanged")

    def drop_gradients(self) -> None:
        """Take the checked work out of the gradients, for a skip."""

    def note_skip(self) -> None:
        for model in self.models:
            model.note_skip()

    def close_undo(self) -> None:
        """Make the restored state the undo point."""
        for model in self.models:
            self.program.thread().undo.after_undo(model.inventory)

    def undo(self, harms: Sequence[Harm]) -> Undone:
        """Put back the statistics and buffers that the checked work has changed."""
        return self.undo_entries(self.own_entries(harms), self.rescans(harms))

    def undo_for_stop(self, harms: Sequence[Harm]) -> Undone:
        """Undo as for a skip, but leave the gradients for the user to look at, and close the step."""
        thread = self.program.thread()
        # The gradients come first. Should the rest fail, they still cannot reach the weights.
        thread.undo.leave_gradients_for_inspection(self.parameters)
        undone = self.undo(harms)
        harmed_state = [harm.name for harm in harms if harm.is_in_state]
        for model in self.models:
            model.allowances.note_stop([*undone.harmed, *harmed_state])
        self.close_undo()
        thread.recorder.forget_calls()
        return undone

    def own_entries(self, harms: Sequence[Harm]) -> list[Entry]:
        """List the work that the loss or the harmed results descend from. A dry run before it is not among them."""
        results = [harm.source for harm in harms if harm.source is not None]
        own = ancestors([*self.record.roots, *results])
        # Where the tape has a gap, any call of the open step may be behind the result.
        ends_of_tape = [root.tensor for root in self.record.roots if isinstance(root, ExternalTensor)]
        reaches_a_model = any(entry.snapshots for entry in own)
        if not reaches_a_model:  # a model may hand on its result through an attribute or a hook
            ends_of_tape += external_tensors(own)
        has_gap = not all(tensor.is_leaf for tensor in ends_of_tape)
        if has_gap:
            return ancestors([], [*own, *self.record.calls])
        return own

    def rescans(self, harms: Sequence[Harm]) -> dict[WatchedModel, StillHarmed]:
        """Give each model a function that scans it again. An undo learns from that if it has gone back far enough."""
        return {model: functools.partial(_still_harmed, model, harms) for model in self.models}

    def undo_entries(
        self, entries: Sequence[Entry], rescans: dict[WatchedModel, StillHarmed], whole_update: bool = False
    ) -> Undone:
        """Undo the entries in each model. If a call in another thread has harmed a model, undo that call instead."""
        thread = self.program.thread()
        undone = Undone()
        own_models = {}
        for model, still_harmed in rescans.items():
            other = model.training_thread
            if other is not None and self._was_last_changed_elsewhere(model) and still_harmed():
                other.undo.undo_state([], {model.inventory: still_harmed})
                undone = undone.merged_with(Undone(harmed=still_harmed(), keeps_earlier_calls=True))
            else:
                own_models[model.inventory] = still_harmed
            if self.spans_threads and other is not None and other is not thread:
                other.abandon_step(model.inventory)
        if self.spans_threads and len(own_models) == len(rescans):
            undone = Undone(keeps_other_threads=True)
        undone = undone.merged_with(thread.undo.undo_state(entries, own_models, whole_update))
        for model in rescans:
            self.program.registry.index_tensors(model.inventory)  # buffers may be bound to their earlier tensors again
        self.program.tracing.renew(thread.recorder)
        return undone

    @property
    def spans_threads(self) -> bool:
        """Whether a model with running statistics was called in another thread, which has their copy."""
        return False

    def _was_last_changed_elsewhere(self, model: WatchedModel) -> bool:
        assert model.training_thread is not None
        here = self.program.thread().undo.last_copy_time(model.inventory)
        return model.training_thread.undo.last_copy_time(model.inventory) > here

    def describe_state(self, fault: Fault, undone: Undone) -> str | None:
        """Say what is wrong with the state after an undo. Return None if the undo has left it sound."""
        if fault.phase == "optimizer":
            return say("state.update_applied")
        if fault.phase == "parameter":
            return self.describe_bad_weights()
        if undone.harmed:
            return say("state.still_harmed", names=", ".join(undone.harmed[:_MAX_NAMES]))
        if self.program.thread().weights_have_moved:
            return say("state.closure")
        return None

    def describe_bad_weights(self) -> str:
        """Say what has become of weights that were non-finite before the checked work."""
        return say("state.there_before")

    def release(self, keep_entries: bool = False, keep_trace: bool = False) -> None:
        """Free what the check has kept alive of its step."""


@dataclass(frozen=True, eq=False)
class CheckResult:
    """The harm that a check has found and, once that is diagnosed, its fault."""

    check: Check
    harms: Sequence[Harm]
    notes: Sequence[str] = ()  # for the report
    has_overflow: bool = False  # in the gradients, for the GradScaler to skip
    diagnosis: Diagnosis | None = None
    # In a job with several ranks.
    sent: Sequence[Harm] = ()  # non-finite values that went to another rank; they are evidence, and no harm here
    partners: Partners | None = None  # the ranks that replay the step together with this one

    @property
    def models(self) -> Sequence[WatchedModel]:
        return self.check.models

    @property
    def fault(self) -> Fault:
        assert self.diagnosis is not None
        return self.diagnosis.fault

    @property
    def owner(self) -> WatchedModel:
        """The model whose fault it is: the one that holds the culprit's layer, or else the first that was harmed."""
        if self.diagnosis is not None and self.diagnosis.layer is not None:
            return self.check.model_of(self.diagnosis.layer.inventory)
        for harm in self.harms:
            if harm.inventory is not None:
                return self.check.model_of(harm.inventory)
        return self.models[0]

    def diagnose(self) -> CheckResult | None:
        """Return the result with its diagnosis, or None if its harm is no fault. An existing diagnosis is reused."""
        if self.diagnosis is not None:
            return self
        return self.check.diagnose(self)

    def diagnosed(self, diagnosis: Diagnosis) -> CheckResult:
        return dataclasses.replace(self, diagnosis=diagnosis)

    def with_harms(self, harms: Iterable[Harm]) -> CheckResult:
        return dataclasses.replace(self, harms=list(harms))


def state_record(trigger: Trigger, program: Program, groups: Sequence[ScanGroup]) -> StepRecord:
    """Queue scans that have nothing to do with the calls of the open step."""
    recorder = program.thread().recorder
    return StepRecord(trigger, Scans(groups), recorder.tape, writes=tuple(recorder.writes))


def _still_harmed(model: WatchedModel, harms: Sequence[Harm]) -> list[str]:
    """Name the statistics and buffers that are non-finite now, and such weights as the step has written to."""
    slots = list(model.inventory.state)
    older = set()  # they were non-finite before the step, so no undo reaches them
    for harm in harms:
        if harm.role is not TensorRole.STATE:
            continue
        has_new_elements = harm.mask is not None
        if not has_new_elements:
            older.add(harm.name)
        if harm.inventory is model.inventory and harm.slot is not None and not harm.slot.is_state:
            slots.append(harm.slot)
    slots, state = bound_tensors(slots)
    names = []
    for harm in harm_in(Scans([ScanGroup(TensorRole.STATE, state, model.inventory, slots)])):
        if not model.allowances.covers_state(harm, is_start=harm.name not in older):
            names.append(harm.name)
    return names

"""Gives the order of a diagnosis.

1. Get a trace of the step: the live one if there is one, or else a replay.
2. Find the harmed tensors in that trace (`harmed_values.py`).
3. Walk back from them to the op or the datum that is to blame (`blame/`), and describe it (`confirm.py`).
4. Find the cause (`cause/`), the samples and the chain from cause to harm (`details.py`).
5. Replay the step with each change that the cause suggests (`trials.py`).
"""

from __future__ import annotations

import dataclasses
import time
from typing import NamedTuple, Sequence

from ..capture.record import TensorRole
from ..capture.tape import Entry, TapedTensor, ancestors
from ..core.interruptions import defer_signals
from ..core.paddle_errors import plain_cause
from ..core.sites import Site
from ..fault import Fault
from ..framework import execution_state
from ..framework.exported import rehearsal
from ..framework.observers import ReplayRefused, unobserved
from ..messages import say
from ..replay.graph import NotKept
from ..replay.playback import Playback, ReplayFailure, Unreplayable, replayed
from ..replay.sandbox import inventories_of, layers_of
from ..replay.side_effects import SideEffects
from ..replay.tracer import Tracer
from ..replay.values import Keep
from ..report.notices import report_internal_error, suppress_internal_errors
from .ancestry import ancestor_ops
from .batch import copy_batch
from .blame.cpu_comparison import first_wrong_result
from .blame.culprit import Culprit
from .blame.walk import blame
from .cause.evidence import UnreproducedEvidence
from .cause.explanation import set_cause
from .cause.search import ask_detectors
from .confirm import MadeEarlier, confirm_culprit
from .describe import describe_op, describe_unexplained, locate, show_harm
from .details import add_details
from .file_names import note_names_in_file
from .harmed_values import HarmedValue, harmed_in_live_trace, harmed_in_replay
from .incident import Diagnosis, Incident
from .library_advice import advice_outside_library
from .remedies import Remedy
from .replay_record import ReplayRecord
from .state import describe_state, explain_initial_value
from .trials import run_trials
from .weight_writes import WeightWrite

_MAX_HANDED_OVER = 3
_MAX_SIDE_EFFECTS_NAMED = 6
_SECONDS_FOR_WRONG_KERNEL = 20.0  # only when nothing else explains the fault


def diagnose(incident: Incident) -> Diagnosis:
    """Find the op or the input behind the harm that a step did."""
    with defer_signals(), unobserved():
        diagnosis = _StepDiagnosis(incident).run()
    explain_initial_value(diagnosis, incident)
    note_names_in_file(diagnosis.fault, incident.registry)
    return diagnosis


def diagnose_state(incident: Incident, write: WeightWrite) -> Diagnosis:
    """Describe non-finite weights or optimizer state that `write` has left, with no replay."""
    diagnosis = describe_state(incident, write)
    explain_initial_value(diagnosis, incident)
    note_names_in_file(diagnosis.fault, incident.registry)
    return diagnosis


def diagnose_written_state(incident: Incident, write: WeightWrite) -> Diagnosis:
    """Diagnose non-finite weights or optimizer state, and blame an op if the program wrote an op's result there."""
    diagnosis = _op_behind_write(incident)
    if diagnosis is None:
        return diagnose_state(incident, write)
    diagnosis.fault.phase = "optimizer"
    diagnosis.fault.subject = diagnosis.fault.harm
    return diagnosis


def diagnose_edited_gradients(incident: Incident, update_site: Site | None) -> Diagnosis:
    """Diagnose gradients that were finite after backward, and are not when the update is about to read them."""
    diagnosis = _op_behind_write(incident)
    if diagnosis is None:
        diagnosis = _describe_edited_gradient(incident, update_site)
    diagnosis.fault.phase = "backward"
    diagnosis.fault.notes.append(say("note.gradient_edit"))
    return diagnosis


def _describe_edited_gradient(incident: Incident, update_site: Site | None) -> Diagnosis:
    """Point at the line that wrote to the gradient, or else at the update."""
    harm = incident.harms[0]
    step = max(0, incident.step - 1)
    fault = Fault(step, "backward", reason=say("unknown.gradient_edit"), harm=harm.description)
    write_site = None
    written = incident.record.last_write_to(harm.tensor)
    if written is not None:
        write_site = written.entry.site
    locate(fault, write_site or update_site, None)
    show_harm(fault, harm)
    return Diagnosis(fault, is_finite_alone=write_site is None)


def _op_behind_write(incident: Incident) -> Diagnosis | None:
    """Find the op that made a value which the program then wrote over a harmed tensor."""
    writes = []
    for harm in incident.harms:
        written = incident.record.last_write_to(harm.tensor)
        if written is not None:
            writes.append((written.entry.time, dataclasses.replace(harm, source=written)))
    if not writes:
        return None
    _, first = min(writes, key=lambda pair: pair[0])
    diagnosis = diagnose(dataclasses.replace(incident, harms=[first]))
    if diagnosis.fault.op is None:
        return None
    diagnosis.fault.step = max(0, incident.step - 1)
    return diagnosis


class _Draft(NamedTuple):
    """A diagnosis before its trials, with the remedies that they are to try."""

    diagnosis: Diagnosis
    remedies: Sequence[Remedy] = ()

    @property
    def has_culprit(self) -> bool:
        """Whether it names an op or a datum."""
        fault = self.diagnosis.fault
        return fault.op is not None or fault.verdict == "data"


class _StepDiagnosis:
    """One diagnosis of a step, while it is being made. It remembers how it last replayed the step."""

    def __init__(self, incident: Incident) -> None:
        self._incident = incident
        self._replay = ReplayRecord()
        self._has_live_answer = False

    def run(self) -> Diagnosis:
        """Make the diagnosis. Where a part of it fails, the user still gets the stop and the layer."""
        incident = self._incident
        side_effects = None
        with suppress_internal_errors("diagnosis"):
            side_effects = SideEffects(layers_of(inventories_of(incident.entries())))

        diagnosis, remedies = self._find_culprit()
        fault = diagnosis.fault
        if not fault.harm:
            fault.harm = incident.harms[0].description
        with suppress_internal_errors("diagnosis"):
            diagnosis = dataclasses.replace(diagnosis, batch=copy_batch(incident))

        if not incident.run_history.has_seen(fault):
            with suppress_internal_errors("trials"):
                run_trials(remedies, incident, self._replay, fault)
        fault.advice = advice_outside_library(fault)

        has_run_users_code = bool(fault.trials) or not self._has_live_answer
        if side_effects is not None and has_run_users_code:
            with suppress_internal_errors("diagnosis"):
                names = side_effects.names()
                if names:
                    fault.notes.append(say("note.side_effects", names=names[:_MAX_SIDE_EFFECTS_NAMED]))
        return diagnosis

    def _find_culprit(self) -> _Draft:
        try:
            draft = self._from_live_trace()
            if draft is not None:
                self._has_live_answer = True
                return draft
            if self._incident.partners is not None:
                return self._from_joint_replay()
            return self._from_replays()
        except ReplayRefused as refusal:
            return self._unexplained(refusal.args[0])
        except Exception as error:
            if not isinstance(error, MemoryError):
                report_internal_error("diagnosis", error)
            return self._unexplained(say("unknown.replay_failed", error=plain_cause(error)))

    def _unexplained(self, reason: str) -> _Draft:
        return _Draft(describe_unexplained(self._incident, reason))

    def _from_live_trace(self) -> _Draft | None:
        """Diagnose from the trace of the real step. Return None if there is none, or if it does not show enough."""
        harms = self._incident.harms
        tracer: Tracer | None = self._incident.record.trace
        if tracer is None or tracer.broken or tracer.is_closed or tracer.keep is Keep.NON_FINITE:
            return None
        if any(harm.source is not None and harm.role is TensorRole.WEIGHT for harm in harms):
            return None
        harmed = harmed_in_live_trace(harms, tracer)
        try:
            with execution_state.random_state_kept():
                draft = self._from_harmed_values(harmed, tracer)
        except (NotKept, MadeEarlier):
            return None
        if draft is None or not draft.has_culprit:
            return None
        if draft.diagnosis.fault.op == "run_program":  # a compiled function, whose ops only a replay can show
            return None
        return draft

    def _from_replays(self) -> _Draft:
        """Replay the step, and do so again if it needs values that it has freed or entries that it has left out."""
        incident = self._incident
        entries = incident.entries()
        keep = Keep.NEEDED
        handed_over: list[TapedTensor] = []
        while True:
            try:
                return self._from_one_replay(entries, keep, handed_over)
            except NotKept:
                if keep is Keep.ALL:
                    raise
                keep = Keep.ALL
            except MadeEarlier as made:
                was_tried = any(taped is made.taped for taped in handed_over)
                if was_tried or len(handed_over) == _MAX_HANDED_OVER:
                    return self._unexplained(say("unknown.unseen"))
                handed_over.append(made.taped)
                entries = incident.without_forbidden(ancestors([made.taped], entries))

    def _from_joint_replay(self) -> _Draft:
        """Replay the step together with other ranks. That happens only once, so it keeps every value."""
        try:
            return self._from_one_replay(self._incident.entries(), Keep.ALL, ())
        except MadeEarlier:
            return self._unexplained(say("unknown.unseen"))

    def _from_one_replay(self, entries: list[Entry], keep: Keep, handed_over: Sequence[TapedTensor]) -> _Draft:
        incident = self._incident
        self._replay = dataclasses.replace(self._replay, entries=entries, handed_over=handed_over)
        with replayed(entries, incident.registry, keep, handed_over, incident.partners) as playback:
            draft = self._from_playback(playback)
            fault = draft.diagnosis.fault
            if playback.tracer.saw_compiled and fault.op:
                fault.notes.append(say("note.to_static"))
            elif playback.tracer.saw_compiled:
                _explain_unknown_in_compiled(fault, playback.tracer)
            if playback.tracer.saw_exported and getattr(fault.reason, "id", None) == "unknown.not_reproduced":
                fault.reason = playback.tracer.not_interpreted or say("unknown.exported_differs")
            return draft

    def _from_playback(self, playback: Playback) -> _Draft:
        """Finish a replay whose forward has run, and diagnose from its trace."""
        incident = self._incident
        last_failure = None
        if playback.failures:
            last_failure = list(playback.failures.values())[-1]

        draft = None
        try:
            if self._needs_backward(playback.tracer):
                playback.backward(incident.record.roots, incident.record.seeds)
        except Unreplayable as error:
            last_failure = error.failure
        else:
            seconds = time.monotonic() - playback.began - rehearsal.seconds_spent_since(playback.began)
            self._replay = dataclasses.replace(self._replay, seconds=seconds, mismatched=set(playback.failures))
            if incident.partners is not None:
                incident.partners.leave()
            draft = self._from_harmed_values(harmed_in_replay(incident.harms, playback), playback.tracer)

        has_mismatched_layer = any(failure.layer is not None for failure in playback.failures.values())
        if draft is not None and (draft.has_culprit or not has_mismatched_layer):
            return draft
        return self._without_reproduction(playback.tracer, _failure_to_report(playback, last_failure))

    def _needs_backward(self, tracer: Tracer) -> bool:
        incident = self._incident
        if incident.partners is not None:
            return incident.partners.runs_backward
        # A backward inside an unfinished call has already run, as a part of that call.
        if tracer.passes and any(not entry.is_finished for entry in incident.record.calls):
            return False
        return all(harm.is_from_backward for harm in incident.harms)

    def _from_harmed_values(self, harmed: list[HarmedValue], tracer: Tracer) -> _Draft | None:
        """Diagnose the first harm that the program did not mean. If it meant them all, describe the first."""
        if harmed and all(harm.is_from_backward for harm, _ in harmed):
            harmed = [min(harmed, key=lambda each: each.value.time)]
        first = None
        for each in harmed:
            draft = self._from_harmed_value(each, tracer)
            if not draft.diagnosis.is_intended:
                return draft
            if first is None:
                first = draft
        return first

    def _from_harmed_value(self, harmed: HarmedValue, tracer: Tracer) -> _Draft:
        incident = self._incident
        harm = harmed.harm
        culprit = blame(harmed.value, harm.mask, tracer.ops, incident.registry)
        culprit, diagnosis = confirm_culprit(culprit, incident, tracer, self._replay)
        diagnosis = dataclasses.replace(diagnosis, is_intended=culprit.is_intended)
        diagnosis.fault.harm = harm.description

        remedies: Sequence[Remedy] = ()
        if not culprit.is_intended or harm.role in (TensorRole.LOSS, TensorRole.GRADIENT):
            with suppress_internal_errors("search for the cause"):
                remedies = add_details(diagnosis.fault, culprit, incident, tracer, self._replay)
        return _Draft(diagnosis, remedies)

    def _without_reproduction(self, tracer: Tracer, failure: ReplayFailure | None) -> _Draft:
        """Diagnose a step whose replay did not give the harm again."""
        draft = self._from_wrong_kernel(tracer, failure)
        if draft is not None:
            return draft
        if failure is not None:
            return _Draft(describe_unexplained(self._incident, failure.reason, failure.layer))
        diagnosis = describe_unexplained(self._incident, say("unknown.not_reproduced"))
        if tracer.saw_exported:  # the replay did not run the same code, so its finite result shows nothing
            return _Draft(diagnosis)
        explanation = ask_detectors(UnreproducedEvidence(self._incident))
        if explanation is not None:
            set_cause(diagnosis.fault, explanation)
        return _Draft(dataclasses.replace(diagnosis, is_finite_alone=True))

    def _from_wrong_kernel(self, tracer: Tracer, failure: ReplayFailure | None) -> _Draft | None:
        """Look for a kernel that returns stale memory. It is seldom non-finite twice, but always far from the CPU."""
        ops = tracer.ops
        if failure is not None and failure.layer is not None:
            ops = list(ancestor_ops(failure.values))
            ops.reverse()
        elif failure is not None and not failure.values:
            return None
        if all(op.device == "cpu" for op in ops):
            return None
        if tracer.keep is not Keep.ALL:
            raise NotKept

        first_pass = None
        if tracer.passes:
            first_pass = tracer.passes[0]
        wrong = first_wrong_result(ops, _SECONDS_FOR_WRONG_KERNEL, first_pass)
        if wrong is None:
            return None
        diagnosis = describe_op(wrong, [], self._incident)
        if diagnosis.fault.verdict != "device":
            return None
        diagnosis.fault.notes.append(say("note.far_from_cpu"))
        remedies = add_details(diagnosis.fault, Culprit([], wrong), self._incident, tracer, self._replay)
        return _Draft(diagnosis, remedies)


def _failure_to_report(playback: Playback, last_failure: ReplayFailure | None) -> ReplayFailure | None:
    """Pick the most useful failure of a replay: one that names a layer, else one of a call, else the last."""
    for failure in playback.failures.values():
        if failure.layer is not None:
            return failure
    for entry, failure in playback.failures.items():
        if entry.snapshots:
            return failure
    return last_failure


def _explain_unknown_in_compiled(fault: Fault, tracer: Tracer) -> None:
    """Say how to get the op of a fault under `to_static`. level="op" does not help, since it sees no op in there."""
    fault.notes.append(say("note.to_static_unknown"))
    if fault.reason == say("unknown.not_reproduced"):
        fault.reason = say("unknown.not_reproduced_compiled")
    random_ops = [op for op in tracer.ops if op.spec.random]
    if len(random_ops) > 1:
        fault.advice = say("advice.sequential_run")
    else:
        fault.advice = say("advice.no_to_static")

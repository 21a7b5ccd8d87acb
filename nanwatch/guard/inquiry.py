"""Has a harmed step diagnosed, or dismisses it if its infinities turn out to be the program's own."""

from __future__ import annotations

import copy
import dataclasses
from types import FrameType
from typing import Iterable, Sequence

from ..capture.inventory import bound_tensors
from ..capture.record import ScanGroup, Scans, TensorRole, Trigger
from ..capture.registry import Registry
from ..core.sites import is_user_frame, stack_frames
from ..diagnose.describe import show_harm
from ..diagnose.diagnosis import diagnose, diagnose_edited_gradients, diagnose_state, diagnose_written_state
from ..diagnose.incident import Diagnosis, Harm, Incident
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..fault import Fault
from ..framework import fleet, tensors
from ..messages import say
from ..report.notices import suppress_internal_errors
from . import masks
from .allowances import may_start_so
from .checks.check import Check
from .harm import find_harm
from .run_history import RunHistory
from .undo.log import UndoLog

_MAX_FRAMES = 12


def inquire(case: Check, registry: Registry, undo: UndoLog) -> Diagnosis | None:
    """Harm has been seen, so from here on no failure may lose the stop."""
    with suppress_internal_errors("diagnosis"):
        diagnosis = _inquire(case, registry, undo)
        if diagnosis is not None:
            diagnosis.fault.training = case.trigger is not Trigger.EVALUATION
        return diagnosis
    fault = Fault(case.step, "forward", reason=say("unknown.own_failure"), harm=case.harms[0].description)
    show_harm(fault, case.harms[0])
    return Diagnosis(fault)


def _inquire(case: Check, registry: Registry, undo: UndoLog) -> Diagnosis | None:
    if case.trigger is Trigger.SAVE:
        return _before_save(case, registry)
    if case.trigger in (Trigger.WEIGHTS, Trigger.UPDATE):
        return _after_write(case, registry)
    if case.partners is not None or case.evidence:
        return _with_unseen_write(case, registry, diagnose(incident_of(case, _nearest(case.harms), registry)))
    for harm in case.harms:
        if harm.role is TensorRole.STATE:
            harm.source = case.record.tape.taped_tensor_of(harm.tensor)  # a buffer that was bound to an op's result
    older = _older_infinities(case, undo)
    for harm in older:
        diagnosis = _accident_behind(case, harm, registry)
        if diagnosis is not None:
            return diagnosis
        case.model_of(harm.inventory).allowances.accept(harm)
        case.harms = [each for each in case.harms if each is not harm]
    gradients = [harm for harm in case.harms if harm.role is TensorRole.GRADIENT]
    results = [harm for harm in case.harms if harm.role is not TensorRole.GRADIENT]
    for harms in filter(None, [results, gradients]):
        diagnosis = _diagnose_unless_meant(case, harms, registry)
        if diagnosis is not None:
            return _with_unseen_write(case, registry, diagnosis)
    return None


def _nearest(harms: Sequence[Harm]) -> Sequence[Harm]:
    return [harm for harm in harms if not harm.is_from_backward] or harms


def _before_save(case: Check, registry: Registry) -> Diagnosis:
    change = WeightWrite(WriteKind.WRITTEN, case.step, case.site)
    diagnosis = diagnose_state(incident_of(case, case.harms[:1], registry), change)
    diagnosis.fault.harm = say("harm.save", path=case.target) if case.target else say("harm.stream")
    return diagnosis


def incident_of(case: Check, harms: Sequence[Harm], registry: Registry, frames: Iterable[FrameType] = ()) -> Incident:
    users = [frame for frame in frames or stack_frames() if is_user_frame(frame)][:_MAX_FRAMES]
    past = RunHistory(case.models, registry, case.record)
    return Incident(case.step, harms, case.record, registry, users, past, partners=case.partners)


def _diagnose_unless_meant(case: Check, harms: list[Harm], registry: Registry) -> Diagnosis | None:
    """Diagnose the harms. One in an output or a buffer is no fault if the program meant it, or the user allows it."""
    if any(harm.role not in (TensorRole.OUTPUT, TensorRole.STATE) for harm in harms):
        return diagnose(incident_of(case, harms, registry))
    allowances = case.models[0].allowances
    only_outputs = all(harm.role is TensorRole.OUTPUT for harm in harms)
    signature = masks.signature_of(case, harms)
    first_flagged = next(iter(masks.flagged_in_last_call(case)), None)
    if only_outputs and (signature in allowances.masks or allowances.names_layer(first_flagged)):
        return None
    parts = masks.by_sign(harms)
    if not masks.are_meant(case, parts, signature, registry):
        diagnosis = diagnose(incident_of(case, parts, registry))
        only_neginf = all(harm.counts.only_neginf for harm in harms)
        is_unexplained = diagnosis.fault.op is None and diagnosis.fault.verdict == "unknown"
        is_allowed = only_outputs and allowances.names_layer(diagnosis.layer)
        if not (diagnosis.is_intended or is_allowed or (only_neginf and is_unexplained)):
            return diagnosis
        if not any(harm.counts.nan for harm in harms):
            allowances.confirm_mask(signature)
    for harm in harms:
        if harm.role is TensorRole.STATE:
            case.model_of(harm.inventory).allowances.accept(harm)
    return None


def _older_infinities(case: Check, undo: UndoLog) -> list[Harm]:
    """Those that state held before the step. Where the step has added to them, the harm's mask marks the new ones."""
    older = []
    for harm in case.harms:
        if harm.role is not TensorRole.STATE or harm.slot is None or harm.inventory is None:
            continue
        now = tensors.to_host(harm.tensor)
        with undo.peek_before(harm.inventory, case.own_entries() or case.record.calls) as restored:
            earlier = harm.slot.fetch()
            before = None if earlier is None else tensors.to_host(earlier)
        is_known = not any(harm.slot is slot for saved in restored for slot in saved.uncopied)
        if before is not None and before.data.shape == now.data.shape and (now.bad() & ~before.bad()).any():
            harm.mask = now.bad() & ~before.bad()
        elif is_known and may_start_so(harm):
            older.append(harm)
    return older


def _accident_behind(case: Check, harm: Harm, registry: Registry) -> Diagnosis | None:
    """Between two steps a program may reset a running minimum to Inf, or take the log of a mask. It may also overflow.

    The run may be healthy, so only the write and the ops behind it are replayed.
    """
    write = harm.source or case.record.last_write_to(harm.tensor)
    if write is None or not case.model_of(harm.inventory).trained_steps:
        return None
    alone = copy.copy(case)
    alone.record = case.record._replace(calls=(), roots=(), seeds=(), trace=None)
    incident = incident_of(alone, [dataclasses.replace(harm, source=write)], registry)
    incident.may_be_healthy = True
    diagnosis = diagnose(incident)
    is_mask = harm.counts.only_neginf and diagnosis.fault.verdict == "math"
    return None if diagnosis.fault.op is None or diagnosis.is_intended or is_mask else diagnosis


def _with_unseen_write(case: Check, registry: Registry, diagnosis: Diagnosis) -> Diagnosis:
    """Bad weights explain all that follows, and some ways of writing to them go unseen."""
    written = {harm.name for harm in case.harms if harm.role is TensorRole.STATE}
    for model in case.models:
        slots, found = bound_tensors(slot for slot in model.inventory.parameters if not slot.is_state)
        scans = Scans([ScanGroup(TensorRole.WEIGHT, list(map(fleet.local_part, found)), model.inventory, slots)])
        harms = [harm for harm in find_harm(scans.groups, scans.read()) if harm.name not in written]
        harms = [harm for harm in harms if not model.allowances.covers_state(harm, is_start=True)]
        if harms:
            case.harms += harms
            return diagnose_state(incident_of(case, harms, registry), WeightWrite(WriteKind.UNSEEN, case.step))
    return diagnosis


def _after_write(case: Check, registry: Registry) -> Diagnosis | None:
    """Diagnose what a scan at a fixed point has found, unless an undo or the program has mended it since."""
    case.harms = [harm for harm in case.harms if tensors.to_host(harm.tensor).bad().any()]
    if not case.harms:
        return None
    incident = incident_of(case, case.harms, registry)
    if case.harms[0].role is TensorRole.GRADIENT:
        return diagnose_edited_gradients(incident, case.site)
    change = case.change
    if case.harms[0].slot is None and case.optimizer_load is not None:
        change = case.optimizer_load
    assert change is not None
    return diagnose_written_state(incident, change)

"""Describes non-finite weights or optimizer state for which no op is to blame."""

from __future__ import annotations

from ..fault import Fault
from ..messages import say
from .cause.evidence import GrowthEvidence, InitialValueEvidence, UpdateEvidence, WriteEvidence
from .cause.explanation import CauseKind, Explanation, set_cause
from .cause.search import ask_detectors, explain_growth
from .describe import locate, show_harm
from .incident import Diagnosis, Incident
from .weight_writes import WeightWrite, WriteKind


def describe_state(incident: Incident, write: WeightWrite) -> Diagnosis:
    """Describe the first harmed tensor, and find its cause in what last wrote to it."""
    harm = incident.harms[0]
    layer = None
    tensor = None
    if harm.slot is not None:
        layer = harm.slot.layer
        tensor = harm.slot.fetch()

    if write.kind is WriteKind.UPDATED:
        fault = Fault(write.step, "optimizer", subject=harm.name, reason=say("unknown.update"))
    else:
        fault = Fault(incident.step, "parameter", subject=harm.name, verdict="data")
    locate(fault, write.site, layer)
    show_harm(fault, harm)
    if len(incident.harms) > 1:
        fault.notes.append(say("note.more_tensors", count=len(incident.harms) - 1))

    if write.kind is WriteKind.UPDATED:
        _explain_update(fault, UpdateEvidence(incident, harm, write, incident.run_history.last_gradient(harm)))
    else:
        _explain_write(fault, WriteEvidence(incident, harm, write))
    return Diagnosis(fault, layer, datum=tensor)


def _explain_update(fault: Fault, evidence: UpdateEvidence) -> None:
    """Add the settings of the update and its cause. Nothing is known about an update by hand."""
    write = evidence.write
    explanation = None
    if write.optimizer is None:
        fault.notes.append(say("note.by_hand"))
    else:
        explanation = ask_detectors(evidence)
        if explanation is not None and (explanation.kind is CauseKind.DIVERGENCE or evidence.has_huge_gradient):
            explanation = explain_growth(GrowthEvidence(evidence.incident, explanation))
        if write.learning_rate is not None:
            fault.notes.append(say("note.optimizer", optimizer=write.optimizer, rate=write.learning_rate))
    if evidence.gradient is not None:
        fault.notes.append(say("note.largest_gradient", peak=evidence.gradient))
    if explanation is None:
        explanation = Explanation(CauseKind.UNKNOWN, subject=evidence.harm.name)
    set_cause(fault, explanation)


def _explain_write(fault: Fault, evidence: WriteEvidence) -> None:
    explanation = ask_detectors(evidence)
    if explanation is not None:
        set_cause(fault, explanation)
    elif evidence.write.kind is WriteKind.UNSEEN:
        fault.notes.append(say("note.unseen_write"))


def explain_initial_value(diagnosis: Diagnosis, incident: Incident) -> None:
    """If the cause is a tensor that was non-finite from the start, say where it got its values."""
    cause = diagnosis.fault.cause
    if cause.kind != CauseKind.INITIAL or diagnosis.datum is None:
        return
    explanation = ask_detectors(InitialValueEvidence(incident, diagnosis.datum, cause.subject))
    if explanation is not None:
        set_cause(diagnosis.fault, explanation)

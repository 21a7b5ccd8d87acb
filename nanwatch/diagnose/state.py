"""Describes non-finite weights or optimizer state, and finds their cause."""

from __future__ import annotations

import math

from ..capture.record import TensorRole
from ..core.arrays import FLOAT_TYPES
from ..fault import Fault
from ..framework import tensors
from ..messages import say
from ..report.wording import short_path, short_site
from .cause.explanation import CauseKind, Explanation, explain
from .describe import locate, show_harm
from .details import set_cause
from .incident import Diagnosis, Harm, Incident
from .weight_writes import WeightWrite, WriteKind

_SQUARE_OVERFLOWS = 1e19


def describe_weights(incident: Incident, change: WeightWrite) -> Diagnosis:
    """Describe non-finite weights or optimizer state for which no op is to blame."""
    harms = incident.harms
    harm = harms[0]
    is_update = change.kind is WriteKind.UPDATED
    fault = Fault(
        change.step if is_update else incident.step, "optimizer" if is_update else "parameter", subject=harm.name
    )
    locate(fault, change.site, harm.slot and harm.slot.layer)
    show_harm(fault, harm)
    if len(harms) > 1:
        fault.notes.append(say("note.more_tensors", count=len(harms) - 1))
    if is_update:
        gradient = incident.run_history.last_gradient(harm)
        fault.reason = say("unknown.update")
        fault.notes += _circumstances(change, gradient)
        set_cause(fault, _cause_in_update(harm, change, gradient))
    else:
        fault.verdict = "data"
        if change.kind in (WriteKind.BUILT, WriteKind.LOADED) or not incident.run_history.has_trained(harm):
            id = "loaded_moments" if harm.role is TensorRole.OPTIMIZER else "non_finite_table"
            set_cause(fault, explain(CauseKind.INITIAL, id, None, harm.name))
        elif change.kind is WriteKind.UNSEEN:
            fault.notes.append(say("note.unseen_write"))
    return Diagnosis(fault, harm.slot and harm.slot.layer, datum=harm.slot and harm.slot.fetch())


def _cause_in_update(harm: Harm, change: WeightWrite, gradient: float | None) -> Explanation:
    """The gradients were finite, or the step would have been stopped before."""
    rate = change.learning_rate
    if change.optimizer is None:
        return Explanation(CauseKind.UNKNOWN, subject=harm.name)
    if rate is not None and not math.isfinite(rate):
        id = "rate_not_finite"
    elif change.epsilon == 0:
        id = "epsilon_zero"
    elif change.epsilon is not None and (harm.role is TensorRole.OPTIMIZER or (gradient or 0) > _SQUARE_OVERFLOWS):
        id = "square_overflows" if (gradient or 0) > _SQUARE_OVERFLOWS else "update"
    else:
        largest = FLOAT_TYPES[tensors.name_of_dtype(harm.tensor.dtype)][1]
        id = "step_overflows" if abs(rate or 0) * (gradient or 0) > largest else "update"
    return explain(CauseKind.OPTIMIZER, id, None, harm.name, optimizer=change.optimizer, rate=rate, gradient=gradient)


def explain_state(diagnosis: Diagnosis, incident: Incident) -> None:
    """Adds what only the watch as a whole knows: growth before an update, and where a first value came from."""
    past, registry = incident.run_history, incident.registry
    provenance = registry.provenance
    fault, cause = diagnosis.fault, diagnosis.fault.cause
    is_overflow = getattr(cause.why, "id", None) in ("why.square_overflows", "why.step_overflows", "why.update")
    if is_overflow and past.is_growing_steadily:
        set_cause(fault, explain(CauseKind.DIVERGENCE, "diverging_update", None, cause.subject))
    if cause.kind != CauseKind.INITIAL or diagnosis.datum is None:
        return
    origin, slot = provenance.of(diagnosis.datum), registry.slot_of(diagnosis.datum)
    if origin is not None and origin.site is not None:
        id = "loaded_from" if origin.file else origin.way.value
        set_cause(
            fault,
            explain(
                CauseKind.INITIAL,
                id,
                None,
                cause.subject,
                site=short_site(origin.site),
                file=origin.file and short_path(origin.file),
            ),
        )
        fault.cause.file, fault.cause.line = origin.site.file, origin.site.line
    elif slot is not None and provenance.raw_write_at is not None:
        if provenance.raw_write_at > past.first_call_at:  # a call may have used it while it was still finite
            set_cause(fault, Explanation(CauseKind.UNKNOWN, subject=cause.subject))
    elif slot is not None:
        is_built = slot.is_buffer and not slot.is_state  # a buffer that no checkpoint holds cannot have been loaded
        set_cause(
            fault, explain(CauseKind.INITIAL, "built_somewhere" if is_built else "built_or_loaded", None, cause.subject)
        )


def _circumstances(change: WeightWrite, gradient: float | None) -> list[str]:
    rate = change.learning_rate
    if change.optimizer is None:
        notes = [say("note.by_hand")]
    else:
        notes = [] if rate is None else [say("note.optimizer", optimizer=change.optimizer, rate=rate)]
    if gradient is not None:
        notes.append(say("note.largest_gradient", peak=gradient))
    return notes

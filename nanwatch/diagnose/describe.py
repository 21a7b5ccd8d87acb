"""Turns a culprit into a Fault."""

from __future__ import annotations

from typing import Sequence

from ..capture.inventory import LayerInfo
from ..core.arrays import Array
from ..core.calls import OpCall, Target
from ..core.sites import Site
from ..fault import Fault, TensorSummary, summarise
from ..framework import tensors
from ..messages import say
from ..replay.graph import NAN, Op, Value
from .blame.derivatives import Derivative
from .blame.propagation import BadResult
from .blame.walk import Culprit
from .incident import Diagnosis, Harm, Incident
from .verdict import judge

_MAX_INPUTS = 12


def kind_of(summary: TensorSummary | None) -> str:
    return "NaN" if summary is None or summary.nan else "Inf"


def locate(fault: Fault, site: Site | None, layer: LayerInfo | None) -> None:
    fault.layer = None if layer is None else layer.name
    if site:
        fault.file, fault.line, fault.source = site.file, site.line, site.source or None


def show_value(fault: Fault, array: Array | None, name: str = "") -> None:
    fault.output = summarise(array or Array.empty(), name)
    fault.kind = kind_of(fault.output)


def weight_name(value: Value, incident: Incident) -> str | None:
    """If it is a parameter or buffer. One that is not watched has only Paddle's own name."""
    if value.original is None:
        return None
    item = incident.registry.slot_of(value.original)
    if item is not None:
        return item.name
    return value.original.name if value.original.persistable else None


def _describe_call(op: Op, call: OpCall, target: Target, result: Array | None, incident: Incident) -> Diagnosis:
    fault = Fault(incident.step, "backward" if target.backward or op.in_backward else "forward", op=op.name)
    locate(fault, op.site, op.layer)
    fault.api = op.api
    fault.device, fault.amp = op.device, op.execution_state.amp and str(op.execution_state.amp)
    for value, array in list(zip(op.inputs, call.inputs))[:_MAX_INPUTS]:
        if array is not None:
            fault.inputs.append(summarise(array, weight_name(value, incident) or value.label or ""))
    show_value(fault, result)
    fault.verdict, fault.reruns, fault.reason = judge(call, target, op.device)
    return Diagnosis(fault, op.layer, call, target)


def describe_op(hop: BadResult, incident: Incident, trail: list[BadResult]) -> Diagnosis:
    call = hop.op.as_call(hop.run)
    diagnosis = _describe_call(hop.op, call, hop.target, hop.result.array(), incident)
    fault = diagnosis.fault
    fault.upstream = [summarise(seed) for seed in call.seeds.values()]
    later = trail[trail.index(hop) + 1 :] if hop in trail else trail
    converter = next((step for step in later if step.turns_inf_into_nan), None)
    if converter and not hop.result.bad & NAN:
        fault.notes.append(say("note.became_nan", op=converter.op.at_site))
    if hop.source is not None:
        fault.notes.append(say("note.intended_input"))
    return diagnosis


def describe_derivative(derivative: Derivative, incident: Incident) -> Diagnosis:
    diagnosis = _describe_call(*derivative, incident)
    diagnosis.fault.upstream = [summarise(seed) for seed in derivative.call.seeds.values()]
    diagnosis.fault.notes.append(say("note.derivative", op=derivative.op.name, order=derivative.call.order))
    return diagnosis


def describe_datum(culprit: Culprit, incident: Incident) -> Diagnosis:
    datum, uses = culprit.datum, culprit.trail
    assert datum is not None
    fault = Fault(incident.step, "parameter", verdict="data", subject=weight_name(datum, incident))
    item = incident.registry.slot_of(datum.original)
    layer = item and item.layer
    if fault.subject is None:
        # The datum may be a whole data set. What the user needs is the batch that was cut from it.
        values = [datum, *(hop.result for hop in uses)]
        argument = next((index for index, value in enumerate(values) if value.label), 0)
        variable = None if datum.original is None else incident.variable_holding(datum.original)
        datum, uses = values[argument], uses[argument:]
        fault.phase, fault.subject = "input", datum.label or variable
    first = uses[0].op if uses else None
    if first and not fault.subject:
        layer = first.layer
    locate(fault, first.site if first else None, layer)
    show_value(fault, datum.array(), fault.subject or "")
    fault.device = datum.device or "cpu"
    if first:
        fault.notes.append(say("note.first_used", op=first.name))
    if fault.phase == "input" and any(hop.run for hop in culprit.trail):
        fault.notes.append(say("note.masked_too_late"))
    return Diagnosis(fault, layer or (first.layer if first else None), datum=culprit.datum and culprit.datum.original)


def describe_received(value: Value, ranks: Sequence[int], uses: Sequence[BadResult], incident: Incident) -> Diagnosis:
    """Without `ranks`, it is not known which of them sent it."""
    op = value.producer or (uses[0].op if uses else None)
    is_gradient = op is not None and (op.in_backward or (value.producer is None and uses[0].run is not None))
    fault = Fault(incident.step, "backward" if is_gradient else "forward", device=value.device or "cpu")
    fault.reason = say("unknown.from_rank", rank=", ".join(map(str, ranks))) if ranks else say("unknown.from_ranks")
    site, layer = (op.site, op.layer) if op else (None, None)
    locate(fault, site, layer)
    show_value(fault, value.array())
    return Diagnosis(fault, layer, is_received=True)


def describe_unexplained(incident: Incident, reason: str, layer: LayerInfo | None = None) -> Diagnosis:
    """All that the real step's own checks can say. It never names an op."""
    harm = incident.harms[0]
    layer = layer or incident.first_flagged()
    fault = Fault(incident.step, "backward" if harm.is_from_backward and layer is None else "forward", reason=reason)
    if layer is not None:
        fault.notes.append(say("note.first_flagged"))
    elif harm.slot is not None:
        layer = harm.slot.layer
        fault.notes.append(say("note.last_harmed"))
    locate(fault, next((entry.site for entry in reversed(incident.entries()) if entry.layer), None), layer)
    show_harm(fault, harm)
    return Diagnosis(fault, layer)


def show_harm(fault: Fault, harm: Harm) -> None:
    fault.kind = "NaN" if harm.counts.nan else "Inf"
    try:
        fault.device = tensors.device_of(tensors.dense_part(harm.tensor))
        fault.output = summarise(tensors.to_host(harm.tensor), harm.description)
    except Exception:  # out of memory, most likely: the stop must still come
        fault.output = None

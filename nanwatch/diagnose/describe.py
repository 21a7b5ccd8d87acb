"""Turns a culprit into a Fault."""

from __future__ import annotations

from typing import Any

from ..arrays import Array, summarise
from ..fault import Fault, TensorSummary
from ..framework import tensors
from ..sites import Site
from .blame import Culprit
from .graph import NAN, Value
from .hops import Hop
from .incident import Diagnosis, Incident
from .verdict import judge

_MAX_INPUTS = 12


def kind_of(summary: TensorSummary | None) -> str:
    return "NaN" if summary is None or summary.nan else "Inf"


def locate(fault: Fault, site: Site | None, layer: Any) -> None:
    fault.layer = None if layer is None else layer.name
    if site:
        fault.file, fault.line = site.file, site.line
        fault.source = site.source or None


def _summary(array: Array | None, name: str = "") -> list[TensorSummary]:
    return [] if array is None else [summarise(array, name)]


def _name_of(value: Value, incident: Incident) -> str:
    known = (
        incident.identify(value.original).name if value.original is not None and value.original.persistable else None
    )
    return known or value.label or ""


def describe_op(hop: Hop, incident: Incident, trail: list[Hop]) -> Diagnosis:
    op, target = hop.op, hop.target
    call = op.as_call(hop.run)
    fault = Fault(incident.step, "backward" if target.backward or op.in_backward else "forward", op=op.name)
    locate(fault, op.site, op.layer)
    fault.device, fault.amp = op.device, str(op.ambient.amp) if op.ambient.amp else None
    for value, array in list(zip(op.inputs, call.inputs))[:_MAX_INPUTS]:
        fault.inputs += _summary(array, _name_of(value, incident))
    fault.upstream = [summarise(seed) for seed in call.seeds.values()]
    fault.output = summarise(hop.result.array() or Array.empty())
    fault.kind = kind_of(fault.output)
    fault.verdict, fault.reruns, fault.reason = judge(call, target, op.device)

    later = trail[trail.index(hop) + 1 :] if hop in trail else trail
    converter = next((step for step in later if step.turns_inf_into_nan), None)
    if converter and not hop.result.bad & NAN:
        fault.notes.append(f"The Inf became NaN in {converter.op.name}{converter.op.at_site}.")
    if hop.source is not None:
        fault.notes.append(
            "The Inf in its input was written on purpose, as a mask is; this op is what made it harmful."
        )
    return Diagnosis(fault, op.layer, call, target)


def describe_datum(culprit: Culprit, incident: Incident) -> Diagnosis:
    datum = culprit.datum
    assert datum is not None
    known = incident.identify(datum.original)
    is_input = known.role == "input"
    # The datum may be a whole data set. What the user needs is the batch that was cut from it.
    trail = [datum, *(hop.result for hop in culprit.trail)]
    argument = next((index for index, value in enumerate(trail) if value.label and is_input), 0)
    datum, label, uses = trail[argument], trail[argument].label, culprit.trail[argument:]
    fault = Fault(incident.step, "input" if is_input else "parameter", verdict="data", device=datum.device or "cpu")
    fault.subject = (label or known.name) if is_input else known.name
    first = uses[0].op if uses else None
    layer = known.layer if not is_input else first.layer if first and not fault.subject else None
    locate(fault, first.site if first else None, layer)
    fault.output = summarise(datum.array() or Array.empty(), fault.subject or "")
    fault.kind = kind_of(fault.output)
    if first:
        fault.notes.append(f"It was first used by {first.name}, on the line shown.")
    if culprit.trail and any(hop.run for hop in culprit.trail) and is_input:
        fault.notes.append("The loss is finite, so the value is masked, but too late: backward multiplies it by zero.")
    return Diagnosis(fault, layer or (first.layer if first else None))


def describe_unexplained(incident: Incident, reason: str, layer: Any = None) -> Diagnosis:
    """All that the real step's own checks can say. It never names an op."""
    sink = incident.sinks[0]
    layer = layer or incident.first_flagged
    backward = sink.parameter is not None and layer is None
    fault = Fault(incident.step, "backward" if backward else "forward", reason=reason)
    if layer is not None:
        fault.notes.append("This layer's output was the first seen non-finite; the cause is in it or just before it.")
    elif sink.layer is not None:
        layer = sink.layer
        fault.notes.append(
            "This layer holds the last-used of the tensors that were harmed; the cause may lie after it."
        )
    locate(fault, next((entry.site for entry in reversed(incident.entries) if entry.layer), None), layer)
    try:
        fault.device = tensors.device_of(tensors.dense_part(sink.tensor))
        fault.output = summarise(tensors.to_host(sink.tensor), sink.description)
    except Exception:  # out of memory, most likely: the stop must still come
        fault.output = None
    fault.kind = kind_of(fault.output)
    return Diagnosis(fault, layer)

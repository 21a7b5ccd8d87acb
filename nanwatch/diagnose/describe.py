"""Builds a diagnosis for each sort of culprit: an op, a derivative, a datum, another rank, or none."""

from __future__ import annotations

from typing import Sequence

from ..capture.inventory import LayerInfo
from ..capture.registry import Registry
from ..core import traits
from ..core.arrays import Array
from ..core.calls import OpCall, Target
from ..core.sites import Site
from ..fault import Fault, summarise
from ..framework import tensors
from ..framework.exported.program import Position
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.graph import NAN, Op, Value
from .blame.culprit import tensor_of_datum
from .blame.derivatives import Derivative
from .blame.infinities import first_to_make_nan
from .blame.propagation import BadResult
from .call_stack import frames_of
from .incident import Diagnosis, Harm, Incident
from .variables import variable_holding
from .verdict import find_verdict

_MAX_INPUTS = 12


def describe_op(result: BadResult, trail: Sequence[BadResult], incident: Incident) -> Diagnosis:
    """Describe an op that gave a non-finite output or gradient."""
    call = result.op.as_call(result.run)
    diagnosis = _describe_call(result.op, call, result.target, result.value.array(), incident)
    if result in trail:
        trail = trail[trail.index(result) + 1 :]
    to_nan = first_to_make_nan(trail)
    if to_nan is not None and not result.value.bad & NAN:
        diagnosis.fault.notes.append(say("note.became_nan", op=to_nan.op.at_site))
    if result.source is not None:
        diagnosis.fault.notes.append(say("note.intended_input"))
    return diagnosis


def describe_derivative(derivative: Derivative, incident: Incident) -> Diagnosis:
    """Describe an op whose second or higher derivative is not finite."""
    diagnosis = _describe_call(derivative.op, derivative.call, derivative.target, derivative.result, incident)
    diagnosis.fault.notes.append(say("note.derivative", op=derivative.op.name, order=derivative.call.order))
    return diagnosis


def _describe_call(op: Op, call: OpCall, target: Target, result: Array | None, incident: Incident) -> Diagnosis:
    """Summarise what an op was given and gave, and run it again for the verdict."""
    fault = Fault(incident.step, _phase(target.backward or op.in_backward), op=op.name, api=op.api, device=op.device)
    locate(fault, op.site, op.layer)
    fault.stack = frames_of(op)
    if op.position is not None:
        fault.notes.append(_place_in_program(op.position))
    if op.execution_state.amp:
        fault.amp = str(op.execution_state.amp)
    for value, array in zip(op.inputs[:_MAX_INPUTS], call.inputs):
        if array is not None:
            name = _weight_name(value.original, incident.registry) or value.label or ""
            fault.inputs.append(summarise(array, name))
    fault.upstream = [summarise(seed) for seed in call.seeds.values()]
    _show_value(fault, result)

    verdict = find_verdict(call, target, op.device)
    fault.verdict = verdict.name
    fault.reruns = verdict.reruns
    fault.reason = verdict.reason
    return Diagnosis(fault, op.layer, call, target, result)


def _place_in_program(position: Position) -> str:
    """Say where an op is in an exported program, which seldom has lines."""
    index = position.instruction.index
    parameter = position.program.nearest_parameter(position.instruction)
    if parameter is None:
        return say("note.exported_op", index=index)
    return say("note.exported_op_near", index=index, parameter=parameter)


def describe_datum(datum: Value, trail: Sequence[BadResult], incident: Incident) -> Diagnosis:
    """Describe a non-finite value that no op computed: a weight, a buffer or an input."""
    tensor = tensor_of_datum(datum, incident.registry)
    fault = Fault(incident.step, "parameter", verdict="data", subject=_weight_name(tensor, incident.registry))
    shown = datum
    uses = trail
    if fault.subject is None:
        shown, uses = _as_passed_to_model(datum, trail)
        fault.phase = "input"
        fault.subject = shown.label
        is_named_by_sublayer = shown is datum and shown.is_inner_argument
        if tensor is not None and (is_named_by_sublayer or not shown.label):
            fault.subject = variable_holding(tensor, incident.frames)

    layer = None
    slot = incident.registry.slot_of(tensor)
    if slot is not None:
        layer = slot.layer
    if uses:
        first_use = _first_use(shown, uses[0].op)
        if not fault.subject:  # with no name, it can only be found by the layer that uses it
            layer = first_use.layer
        locate(fault, first_use.site, layer)
        fault.stack = frames_of(first_use)
        if first_use.position is not None and first_use.site is None:
            fault.notes.append(say("note.exported_use", op=first_use.name, index=first_use.position.instruction.index))
        elif any(op.time < first_use.time for op in shown.consumers):
            fault.notes.append(say("note.first_passed_on", op=first_use.name))
        else:
            fault.notes.append(say("note.first_used", op=first_use.name))
        if layer is None:
            layer = first_use.layer
    else:
        locate(fault, None, layer)

    array = shown.array()
    _show_value(fault, array, fault.subject or "")
    fault.device = shown.device or "cpu"
    if fault.phase == "input" and any(result.run is not None for result in trail):
        fault.notes.append(say("note.masked_too_late"))
    return Diagnosis(fault, layer, output=array, datum=tensor)


def _first_use(value: Value, on_trail: Op) -> Op:
    """Find the first op that passed a non-finite value on. The walk may have come by a shortcut around it."""
    for op in value.consumers:
        if op.time < on_trail.time and any(output.bad for output in op.outputs):
            return op
    return on_trail


def _as_passed_to_model(datum: Value, trail: Sequence[BadResult]) -> tuple[Value, Sequence[BadResult]]:
    """Find the model's argument that a datum became, and the rest of the trail from there.

    The datum may be a whole data set. What the user needs is the batch that was cut from it. What a sublayer is
    given counts only if it is such a cut, since the model may have computed it from several inputs.
    """
    if not datum.label:
        for index, result in enumerate(trail):
            if result.value.is_inner_argument and not _only_cuts(trail[: index + 1]):
                break
            if result.value.label:
                return result.value, trail[index + 1 :]
    return datum, trail


def _only_cuts(trail: Sequence[BadResult]) -> bool:
    return all(result.op.name in traits.PICKERS for result in trail)


def describe_received(value: Value, ranks: Sequence[int], uses: Sequence[BadResult], incident: Incident) -> Diagnosis:
    """Describe a value that came from another rank. With no `ranks`, it is not known which of them sent it."""
    op = value.producer
    is_gradient = False
    if op is None and uses:
        op = uses[0].op
        is_gradient = uses[0].run is not None
    if op is not None and op.in_backward:
        is_gradient = True

    fault = Fault(incident.step, _phase(is_gradient), device=value.device or "cpu")
    if ranks:
        fault.reason = say("unknown.from_rank", rank=", ".join(map(str, ranks)))
    else:
        fault.reason = say("unknown.from_ranks")
    layer = None
    if op is not None:
        layer = op.layer
        locate(fault, op.site, layer)
    _show_value(fault, value.array())
    return Diagnosis(fault, layer, is_received=True)


def describe_unexplained(incident: Incident, reason: str, layer: LayerInfo | None = None) -> Diagnosis:
    """Describe a fault from the scans of the real step alone. This never names an op."""
    harm = incident.harms[0]
    if layer is None:
        layer = incident.first_flagged()
    fault = Fault(incident.step, _phase(harm.is_from_backward and layer is None), reason=reason)
    if layer is not None:
        fault.notes.append(say("note.first_flagged"))
    elif harm.slot is not None:
        layer = harm.slot.layer
        fault.notes.append(say("note.last_harmed"))
    locate(fault, _site_of_last_call(incident), layer)
    show_harm(fault, harm)
    return Diagnosis(fault, layer)


def _site_of_last_call(incident: Incident) -> Site | None:
    for entry in reversed(incident.entries()):
        if entry.layer is not None:
            return entry.site
    return None


def locate(fault: Fault, site: Site | None, layer: LayerInfo | None) -> None:
    """Fill in the layer and the line of a new fault, as far as they are known."""
    if layer is not None:
        fault.layer = layer.name
    if site is not None:
        fault.file = site.file
        fault.line = site.line
        fault.source = site.source or None


def show_harm(fault: Fault, harm: Harm) -> None:
    """Make the harmed tensor the value that the fault shows."""
    fault.kind = _nan_or_inf(harm.counts.nan)
    try:
        fault.device = tensors.device_of(tensors.dense_part(harm.tensor))
        fault.output = summarise(tensors.to_host(harm.tensor), harm.description)
    except Exception:  # most likely there is no memory left, and the run must still be stopped
        fault.output = None


def _show_value(fault: Fault, array: Array | None, name: str = "") -> None:
    if array is None:
        array = Array.empty()
    fault.output = summarise(array, name)
    fault.kind = _nan_or_inf(fault.output.nan)


def _nan_or_inf(nan_count: int) -> str:
    return "NaN" if nan_count else "Inf"


def _phase(is_backward: bool) -> str:
    return "backward" if is_backward else "forward"


def _weight_name(tensor: Tensor | None, registry: Registry) -> str | None:
    """Name a tensor if it is a parameter or a buffer. One that is not watched has only Paddle's own name."""
    if tensor is None:
        return None
    slot = registry.slot_of(tensor)
    if slot is not None:
        return slot.name
    if tensor.persistable:
        return tensor.name
    return None

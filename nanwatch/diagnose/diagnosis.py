"""The order of a diagnosis: trace the step, find the harm in that trace, then walk back from it."""

from __future__ import annotations

import dataclasses
import time
from math import prod
from typing import Iterator

from ..capture.record import TensorRole
from ..capture.tape import Entry, ExternalTensor, TapedTensor, ancestors, tensor_of
from ..core.arrays import Array
from ..core.interruptions import defer_signals
from ..core.sites import Site
from ..errors import brief
from ..fault import Fault
from ..framework import execution_state, tensors
from ..framework.observers import ReplayRefused, unobserved
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.graph import NAN, NotKept, Value
from ..replay.playback import Failure, Playback, Unreplayable, replayed
from ..replay.sandbox import inventories_of, layers_of
from ..replay.side_effects import SideEffects
from ..replay.tracer import Tracer, named_arguments
from ..replay.values import Keep
from ..report.notices import report_internal_error, suppress_internal_errors
from ..scan.choose import scan_now
from .blame import cpu_comparison
from .blame.propagation import BadResult, worst
from .blame.walk import Culprit, blame
from .describe import (
    describe_datum,
    describe_derivative,
    describe_op,
    describe_received,
    describe_unexplained,
    locate,
    show_harm,
)
from .details import add_details
from .incident import Diagnosis, Harm, Incident
from .state import describe_weights, explain_state
from .trials import run_trials
from .weight_writes import WeightWrite

_MAX_BATCH_ELEMENTS = 64 << 20  # a larger tensor is the data set, not the batch
_MAX_BATCH_TENSORS = 64
_MAX_HANDED_OVER = 3
_MAX_NAMES = 6
_SEARCH_SECONDS = 20.0  # for a wrong kernel, when nothing else explains the fault
_SECOND_LOOK_SECONDS = 0.5  # for a wrong kernel upstream of an op that is only doing its sums


class _MadeEarlier(Exception):
    """What the trace took for data is the result of an entry that was not replayed."""

    def __init__(self, link: TapedTensor) -> None:
        self.link = link


def diagnose(incident: Incident) -> Diagnosis:
    """Find the op or the input behind the harm that a step did."""
    diagnosis = _trace_and_blame(incident)
    explain_state(diagnosis, incident)
    return diagnosis


def diagnose_state(incident: Incident, write: WeightWrite) -> Diagnosis:
    """Describe non-finite weights or optimizer state that `write` has left, with no replay."""
    diagnosis = describe_weights(incident, write)
    explain_state(diagnosis, incident)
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
        harm = incident.harms[0]
        step = max(0, incident.step - 1)
        fault = Fault(step, "backward", reason=say("unknown.gradient_edit"), harm=harm.description)
        written = incident.record.last_write_to(harm.tensor)
        site = written and written.entry.site
        locate(fault, site or update_site, None)
        show_harm(fault, harm)
        diagnosis = Diagnosis(fault, is_finite_alone=site is None)
    diagnosis.fault.phase = "backward"
    diagnosis.fault.notes.append(say("note.gradient_edit"))
    return diagnosis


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
    diagnosis = diagnose(dataclasses.replace(incident, harms=[first], disbelieved=set()))
    if diagnosis.fault.op is None:
        return None
    diagnosis.fault.step = max(0, incident.step - 1)
    return diagnosis


def _trace_and_blame(incident: Incident) -> Diagnosis:
    """Where the diagnosis fails, the user still gets the stop and the layer."""
    with defer_signals(), unobserved():
        side_effects = None
        with suppress_internal_errors("diagnosis"):
            side_effects = SideEffects(layers_of(inventories_of(incident.entries())))
        is_from_trace = False
        try:
            found = _from_live_trace(incident)
            is_from_trace = found is not None
            diagnosis = found or _from_replays(incident)
        except ReplayRefused as refusal:
            diagnosis = describe_unexplained(incident, refusal.args[0])
        except Exception as error:
            if not isinstance(error, MemoryError):
                report_internal_error("diagnosis", error)
            diagnosis = describe_unexplained(incident, say("unknown.replay_failed", error=brief(error)))
        diagnosis.fault.harm = diagnosis.fault.harm or incident.harms[0].description
        with suppress_internal_errors("diagnosis"):
            diagnosis.batch = _batch(incident)
        if not incident.run_history.has_seen(diagnosis.fault):
            incident.replayed = incident.replayed or incident.entries()
            with suppress_internal_errors("trials"):
                run_trials(diagnosis.plans, incident, diagnosis.fault)
        diagnosis.plans, incident.traced = (), ()
        with suppress_internal_errors("diagnosis"):
            names = side_effects.names() if side_effects else []
            if names and (diagnosis.fault.trials or not is_from_trace):
                diagnosis.fault.notes.append(say("note.side_effects", names=names[:_MAX_NAMES]))
    return diagnosis


def _from_live_trace(incident: Incident) -> Diagnosis | None:
    tracer: Tracer | None = incident.record.trace
    if tracer is None or tracer.broken or tracer.is_closed or tracer.keep is Keep.NON_FINITE:
        return None
    if any(harm.source and harm.role is TensorRole.WEIGHT for harm in incident.harms):
        return None
    reached = [(harm, value) for harm in incident.harms for value in _live_values(harm, tracer)]
    try:
        with execution_state.random_state_kept():
            diagnosis = _explain(incident, tracer, reached)
    except (NotKept, _MadeEarlier):
        return None
    if diagnosis and (diagnosis.fault.op not in (None, "run_program") or diagnosis.fault.verdict == "data"):
        return diagnosis
    return None


def _live_values(harm: Harm, tracer: Tracer) -> list[Value]:
    if harm.is_from_backward:
        return _gradients_of(harm, tracer)
    value = tracer.values.of(harm.tensor)
    return [value] if value.producer or harm.role is not TensorRole.GRADIENT else []


def _gradients_of(harm: Harm, tracer: Tracer) -> list[Value]:
    values = [] if harm.variable is None else tracer.values_of_parameter(harm.variable)
    return [gradient for value in values for gradient in value.gradients.values()]


def _from_replays(incident: Incident) -> Diagnosis:
    """A replay may show that it needs more: values that it let go of, or entries that it left out."""
    if incident.partners is not None:
        return _from_joint_replay(incident)
    entries, keep = incident.entries(), Keep.NEEDED
    handed_over: list[TapedTensor] = []
    while True:
        incident.replayed, incident.handed_over = entries, handed_over
        try:
            with replayed(entries, incident.registry, keep, handed_over) as playback:
                return _from_replay(incident, playback)
        except NotKept:
            if keep is Keep.ALL:
                raise
            keep = Keep.ALL
        except _MadeEarlier as made:
            if len(handed_over) == _MAX_HANDED_OVER or any(link is made.link for link in handed_over):
                return describe_unexplained(incident, say("unknown.unseen"))
            handed_over.append(made.link)
            entries = incident.without_forbidden(ancestors([made.link], entries))


def _from_joint_replay(incident: Incident) -> Diagnosis:
    """There is no second one, so it keeps every value."""
    incident.replayed = incident.entries()
    try:
        with replayed(incident.replayed, incident.registry, Keep.ALL, (), incident.partners) as playback:
            return _from_replay(incident, playback)
    except _MadeEarlier:
        return describe_unexplained(incident, say("unknown.unseen"))


def _from_replay(incident: Incident, playback: Playback) -> Diagnosis:
    tracer, partners = playback.tracer, incident.partners
    failure = next(iter(reversed(playback.failures.values())), None)
    try:
        # A backward inside an unfinished call has run already.
        has_run = bool(tracer.passes) and any(not entry.is_finished for entry in incident.record.calls)
        is_needed = all(harm.is_from_backward for harm in incident.harms) and not has_run
        if is_needed if partners is None else partners.runs_backward:
            playback.backward(incident.record.roots, incident.record.seeds)
    except Unreplayable as error:
        diagnosis, failure = None, error.failure
    else:
        incident.replay_seconds, incident.disbelieved = time.monotonic() - playback.began, set(playback.failures)
        if partners is not None:
            partners.leave()
        reached = [(harm, value) for harm in incident.harms for value in _replayed_values(harm, playback)]
        if not any(value.bad for _, value in reached):  # a reduction leaves its result on one rank
            reached = [(incident.harms[0], value) for op in tracer.ops for value in op.sent or () if value.bad & NAN]
        diagnosis = _explain(incident, tracer, reached)
    call_failure = next((each for each in playback.failures.values() if each.layer), None)
    if diagnosis is None or (call_failure and diagnosis.fault.op is None and diagnosis.fault.verdict != "data"):
        diagnosis = _without_reproduction(incident, tracer, call_failure or _first_of_a_call(playback) or failure)
    if tracer.saw_compiled:
        diagnosis.fault.notes.append(say("note.to_static" if diagnosis.fault.op else "note.to_static_unknown"))
    return diagnosis


def _first_of_a_call(playback: Playback) -> Failure | None:
    return next((failure for entry, failure in playback.failures.items() if entry.snapshots), None)


def _replayed_values(harm: Harm, playback: Playback) -> list[Value]:
    """The replay's counterparts of a harmed tensor, if they are what the scan read."""
    tracer = playback.tracer
    if harm.is_from_backward:
        return _gradients_of(harm, tracer)
    if harm.source is None and harm.slot is None:
        # The call raised before it returned anything: take the last non-finite values that it computed.
        return [value for op in reversed(tracer.ops) for value in op.outputs[:1] if value.bad][:8]
    try:
        if isinstance(harm.source, TapedTensor):
            tensor = playback.output_of(harm.source)
        elif harm.source is not None:
            tensor = playback.resolve(harm.source)
        else:
            tensor = harm.slot and harm.slot.fetch()
    except Unreplayable:
        return []
    if tensor is None:
        return []
    value = tracer.values.of(tracer.stand_ins.get(id(tensor), tensor))
    if value.agrees_with(harm.peak, harm.counts) or _is_part_of(tensor, harm):
        return [value]
    return []


def _is_part_of(view: Tensor, harm: Harm) -> bool:
    """Whether the replay wrote to the harmed tensor through this view, and left it just as the scan had read it."""
    if harm.tensor is None or not tensors.storage(view) or tensors.storage(view) != tensors.storage(harm.tensor):
        return False
    readings = scan_now([harm.tensor])
    return readings.bad.get(0) == harm.counts and readings.peaks[0] == harm.peak


def _without_reproduction(incident: Incident, tracer: Tracer, failure: Failure | None) -> Diagnosis:
    """A kernel that returns stale memory is seldom non-finite twice, but it is always far from the CPU."""
    layer = failure and failure.layer
    ops = list(cpu_comparison.ancestor_ops(failure.values))[::-1] if failure and layer else tracer.ops
    if any(op.device != "cpu" for op in ops) and (failure is None or layer or failure.values):
        if tracer.keep is not Keep.ALL:
            raise NotKept
        hop = cpu_comparison.first_wrong(ops, _SEARCH_SECONDS, tracer.passes[0] if tracer.passes else None)
        diagnosis = describe_op(hop, incident, []) if hop else None
        if diagnosis and diagnosis.fault.verdict == "device":
            diagnosis.fault.notes.append(say("note.far_from_cpu"))
            add_details(Culprit([], hop), diagnosis, incident, tracer)
            return diagnosis
    diagnosis = describe_unexplained(incident, failure.reason if failure else say("unknown.not_reproduced"), layer)
    diagnosis.is_finite_alone = failure is None
    return diagnosis


def _explain(incident: Incident, tracer: Tracer, reached: list[tuple[Harm, Value]]) -> Diagnosis | None:
    """Explain the first harm whose value is non-finite in the trace, passing over those that are so on purpose."""
    reached = [(harm, value) for harm, value in reached if value.bad]
    if all(harm.is_from_backward for harm, _ in reached):
        reached = sorted(reached, key=lambda pair: pair[1].time)[:1]

    def is_buffer(leaf: Value) -> bool:
        item = incident.registry.slot_of(leaf.original)
        return item is not None and item.is_buffer

    first = None
    for harm, value in reached:
        mask = None if value.kept is None else worst(value.array() or Array.empty(), harm.mask)
        culprit = blame(value, mask, tracer.ops, is_buffer)
        diagnosis = _describe(culprit, incident, tracer)
        diagnosis.is_intended, diagnosis.fault.harm = culprit.is_intended, harm.description
        if not culprit.is_intended or harm.role in (TensorRole.LOSS, TensorRole.GRADIENT):
            with suppress_internal_errors("search for the cause"):
                add_details(culprit, diagnosis, incident, tracer)
        if not culprit.is_intended:
            return diagnosis
        first = first or diagnosis
    return first


def _describe(culprit: Culprit, incident: Incident, tracer: Tracer) -> Diagnosis:
    if culprit.received is not None and culprit.received.producer is not None:
        return describe_received(culprit.received, list(culprit.received.producer.bad_senders or ()), (), incident)
    if culprit.datum is not None:
        return _describe_older_value(culprit, culprit.datum, incident)
    if culprit.derivative is not None:
        return describe_derivative(culprit.derivative, incident)
    if culprit.hop is not None:
        diagnosis = describe_op(culprit.hop, incident, culprit.trail)
        may_have_talked = any(value.is_distributed for value in culprit.hop.op.inputs)
        if may_have_talked and diagnosis.fault.verdict in ("transient", "unknown"):
            return describe_received(culprit.hop.result, (), [culprit.hop], incident)
        if diagnosis.fault.verdict in ("math", "precision") and not culprit.is_intended:
            _look_upstream(culprit.hop, diagnosis)
        return diagnosis
    for hop in culprit.suspects:
        diagnosis = describe_op(hop, incident, culprit.trail)
        is_alone = len(culprit.suspects) == 1 and tracer.is_live and not (tracer.saw_hooks or tracer.values.has_gaps)
        if diagnosis.fault.verdict == "device" or is_alone:
            culprit.hop = hop
            return diagnosis
    nearest = next(iter([*culprit.suspects, *culprit.trail]), None)
    if nearest is None or nearest.run is None:
        return describe_unexplained(incident, culprit.reason or "")
    diagnosis = describe_unexplained(incident, culprit.reason or "", nearest.op.layer)
    diagnosis.fault.phase, diagnosis.fault.notes = "backward", []
    return diagnosis


def _describe_older_value(culprit: Culprit, datum: Value, incident: Incident) -> Diagnosis:
    original, record = datum.original, incident.record
    target = None if datum.written_to is None else datum.written_to()
    if incident.registry.slot_of(target) is not None:  # the program wrote it into the model, so it is no batch
        datum.original = target
    elif original is not None and not culprit.is_intended:
        sender = None if original.persistable else record.tape.sender_of(original)
        if sender is not None:
            return describe_received(datum, [] if sender.rank is None else [sender.rank], culprit.trail, incident)
        link = record.tape.taped_tensor_of(original) or record.last_write_to(original, incident.replayed)
        if link is not None:
            raise _MadeEarlier(link)
    return describe_datum(culprit, incident)


def _look_upstream(hop: BadResult, diagnosis: Diagnosis) -> None:
    wrong = cpu_comparison.first_wrong(cpu_comparison.ancestor_ops(hop.op.inputs), _SECOND_LOOK_SECONDS)
    if wrong:
        diagnosis.fault.notes.append(say("note.wrong_upstream", op=wrong.op.at_site, device=wrong.op.device))


def _batch(incident: Incident) -> dict[str, Array]:
    """The models' arguments, and the other tensors that entered the step from outside."""
    found: dict[int, tuple[str, Tensor]] = {}
    for entry in incident.entries():
        for name, tensor, content in _inputs_of(entry):
            if tensor.is_leaf and not tensor.persistable and incident.registry.slot_of(tensor) is None:
                found.setdefault(id(tensor), (name or incident.variable_holding(tensor) or "tensor", content))
            if len(found) == _MAX_BATCH_TENSORS:
                break
    batch: dict[str, Array] = {}
    for index, (name, content) in enumerate(list(found.values())[:_MAX_BATCH_TENSORS]):
        if tensors.has_memory(content) and prod(content.shape) <= _MAX_BATCH_ELEMENTS:
            batch[f"{name}#{index}" if name in batch else name] = tensors.to_host(content)
    return batch


def _inputs_of(entry: Entry) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each with its name as an argument, and its content when the entry met it."""
    layer = entry.layer() if entry.layer else None
    named = [] if layer is None else list(named_arguments(layer, *entry.arguments, kind=(ExternalTensor, TapedTensor)))
    for name, source in [*named, *(("", source) for source in entry.sources if isinstance(source, ExternalTensor))]:
        tensor = source.real_value() if isinstance(source, TapedTensor) else tensor_of(source)
        if tensor is not None:
            yield (
                name,
                tensor,
                source.content if isinstance(source, ExternalTensor) and source.content is not None else tensor,
            )

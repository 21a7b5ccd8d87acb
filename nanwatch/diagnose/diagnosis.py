"""The order of a diagnosis: trace the step, check that the trace is the step that went wrong, then blame."""

from __future__ import annotations

import contextlib
from math import prod
from typing import Any, Iterator

from ..arrays import Array
from ..errors import brief
from ..framework import ambient, intercept, tensors
from ..framework.lane import ReplayRefused, unobserved
from . import audit
from .blame import Culprit, blame
from .describe import describe_datum, describe_op, describe_unexplained
from .graph import NotKept, Value
from .hops import Hop, worst
from .incident import Diagnosis, Incident, Sink
from .replay import Replay
from .tape import Held, Link
from .trace import Tracer, named_arguments

_MAX_BATCH_ELEMENTS = 64 << 20  # a larger tensor is the data set, not the batch
_SEARCH_SECONDS = 20.0  # for a wrong kernel, when nothing else explains the fault
_SECOND_LOOK_SECONDS = 0.5  # for a wrong kernel upstream of an op that is only doing its sums
_NOT_REPRODUCED = 'it did not happen again when the step was replayed; level="op" catches such faults as they happen'


def diagnose(incident: Incident) -> Diagnosis:
    """Never raises an Exception: where the diagnosis fails, the user still gets the stop and the layer."""
    with unobserved():
        try:
            diagnosis = _diagnose(incident)
        except ReplayRefused as refusal:
            diagnosis = describe_unexplained(incident, str(refusal))
        except Exception as error:
            diagnosis = describe_unexplained(incident, f"the replay failed ({brief(error)})")
        diagnosis.fault.harm = diagnosis.fault.harm or incident.sinks[0].description
        with contextlib.suppress(Exception):
            diagnosis.batch = _batch(incident)
    return diagnosis


def _diagnose(incident: Incident) -> Diagnosis:
    if incident.live and not incident.live.broken:
        with contextlib.suppress(NotKept), ambient.random_state_kept():
            diagnosis = _from_trace(incident, incident.live, None)
            if diagnosis and (diagnosis.fault.op not in (None, "run_program") or diagnosis.fault.verdict == "data"):
                return diagnosis
    try:
        return _from_replay(incident, keep_all=False)
    except NotKept:
        return _from_replay(incident, keep_all=True)


@contextlib.contextmanager
def replayed(incident: Incident, keep_all: bool = False) -> Iterator[Replay]:
    """The step's forward pass, run again. On leaving, the program is as it was."""
    with intercept.intercepting(), ambient.random_state_kept(), incident.shelter():
        tracer = Tracer(incident.names, keep_all=keep_all)
        try:
            replay = Replay(tracer)
            replay.run(incident.entries)
            yield replay
        finally:
            tracer.close()


def _from_replay(incident: Incident, keep_all: bool) -> Diagnosis:
    with replayed(incident, keep_all) as replay:
        tracer = replay.tracer
        differing = _first_disagreement(replay)
        backward = differing is None and all(sink.parameter is not None for sink in incident.sinks)
        if backward:
            replay.backward(incident.roots, incident.seeds)
        diagnosis = None if differing else _from_trace(incident, tracer, replay)
        if diagnosis is None:
            diagnosis = _without_reproduction(incident, tracer, differing, keep_all)
        if tracer.saw_compiled:
            diagnosis.fault.notes.append(
                "This step runs through to_static. It was watched at the region's edges, then replayed as plain Python"
                + (
                    " to see the ops inside."
                    if diagnosis.fault.op
                    else ", which did not show which op inside is at fault."
                )
            )
        return diagnosis


def _first_disagreement(replay: Replay) -> tuple[Any, list[Value]] | None:
    """A NaN loss equals any other, so only the layers can tell whether this is the same fault."""
    for entry, outputs in replay.layer_outputs.items():
        now = {layer for layer, values in outputs if any(value.bad for value in values)}
        then, scanned = set(entry.flagged), set(entry.scanned)
        for layer, values in outputs:
            if layer in scanned and (layer in now) != (layer in then):
                return (layer if layer in then else None), values
    return None


def _without_reproduction(incident: Incident, tracer: Tracer, differing: Any, keep_all: bool) -> Diagnosis:
    layer, values = differing or (None, [])
    ops = list(audit.lineage(values))[::-1] if layer else tracer.ops
    if any(op.device != "cpu" for op in ops):
        if not keep_all:
            raise NotKept
        hop = audit.first_wrong(ops, _SEARCH_SECONDS, tracer.passes[0] if tracer.passes else None)
        diagnosis = describe_op(hop, incident, []) if hop else None
        if diagnosis and diagnosis.fault.verdict == "device":
            diagnosis.fault.notes.append(
                "The replay did not repeat the fault, but this op's result is far from the CPU's."
            )
            return diagnosis
    diagnosis = describe_unexplained(incident, _NOT_REPRODUCED, layer)
    diagnosis.clean_replay = differing is None
    return diagnosis


def _from_trace(incident: Incident, tracer: Tracer, replay: Replay | None) -> Diagnosis | None:
    """Explain the first sink whose value is non-finite in the trace, passing over those that are so on purpose."""
    reached = [(sink, value) for sink in incident.sinks for value in _values_of(sink, tracer, replay) if value.bad]
    if all(sink.parameter is not None for sink, _ in reached):
        reached = sorted(reached, key=lambda pair: pair[1].time)[:1]
    first = None
    for sink, value in reached:
        mask = worst(value.array() or Array.empty(), sink.mask) if value.kept is not None else None
        culprit = blame(value, mask, tracer.ops, lambda leaf: incident.identify(leaf.original).role == "buffer")
        diagnosis = _describe(culprit, incident, tracer)
        diagnosis.intended, diagnosis.fault.harm = culprit.intended, sink.description
        if not culprit.intended:
            return diagnosis
        first = first or diagnosis
    return first


def _values_of(sink: Sink, tracer: Tracer, replay: Replay | None) -> list[Value]:
    if sink.parameter is not None:
        return [
            gradient for value in tracer.values_of_parameter(sink.parameter) for gradient in value.gradients.values()
        ]
    if sink.fetch_state is not None:
        return [tracer.values.of(sink.fetch_state())]
    if replay is None:
        return [tracer.values.of(sink.tensor)]
    if sink.source is not None:
        return [tracer.values.of(replay.resolve(sink.source))]
    # The call raised before it returned anything: take the last non-finite values that it computed.
    return [value for op in reversed(tracer.ops) for value in op.outputs[:1] if value.bad][:8]


def _describe(culprit: Culprit, incident: Incident, tracer: Tracer) -> Diagnosis:
    if culprit.datum is not None:
        return describe_datum(culprit, incident)
    if culprit.hop is not None:
        diagnosis = describe_op(culprit.hop, incident, culprit.trail)
        if diagnosis.fault.verdict in ("math", "precision") and not culprit.intended:
            _look_upstream(culprit.hop, diagnosis)
        return diagnosis
    for hop in culprit.suspects:
        diagnosis = describe_op(hop, incident, culprit.trail)
        alone = len(culprit.suspects) == 1 and tracer.live and not (tracer.saw_hooks or tracer.values.has_gaps)
        if diagnosis.fault.verdict == "device" or alone:
            return diagnosis
    nearest = culprit.suspects[0] if culprit.suspects else culprit.trail[0] if culprit.trail else None
    diagnosis = describe_unexplained(incident, culprit.reason or "", nearest.op.layer if nearest else None)
    if nearest and nearest.run:
        diagnosis.fault.phase, diagnosis.fault.notes = "backward", []
    return diagnosis


def _look_upstream(hop: Hop, diagnosis: Diagnosis) -> None:
    wrong = audit.first_wrong(audit.lineage(hop.op.inputs), _SECOND_LOOK_SECONDS)
    if wrong:
        diagnosis.fault.notes.append(
            f"Its input descends from {wrong.op.name}{wrong.op.at_site}, whose result on {wrong.op.device} is"
            " finite but far from the CPU's. Run nanwatch doctor."
        )


def _batch(incident: Incident) -> dict[str, Array]:
    """The models' arguments, and the other tensors that entered the step from outside."""
    found: dict[int, tuple[str, Any]] = {}
    for entry in incident.entries:
        layer = entry.layer() if entry.layer else None
        named = named_arguments(layer, *entry.arguments, kind=(Held, Link)) if layer is not None else ()
        for name, source in [*named, *(("", source) for source in entry.sources if isinstance(source, Held))]:
            tensor = (
                source() if isinstance(source, Link) else source.tensor if source.content is None else source.content
            )
            if tensor is not None and not tensor.persistable and tensor.is_leaf and tensors.has_memory(tensor):
                found.setdefault(id(source() if isinstance(source, Link) else source.tensor), (name, tensor))
    batch: dict[str, Array] = {}
    for index, (name, tensor) in enumerate(list(found.values())[:64]):
        if prod(tensor.shape) > _MAX_BATCH_ELEMENTS:
            continue
        name = name or incident.identify(tensor).name or "tensor"
        batch[f"{name}#{index}" if name in batch else name] = tensors.to_host(tensor)
    return batch

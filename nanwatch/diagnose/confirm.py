"""Checks the culprit that the walk has found against the tape and the reruns, and picks its description."""

from __future__ import annotations

import dataclasses

from ..capture.tape import TapedTensor
from ..messages import say
from ..replay.graph import Value
from ..replay.tracer import Tracer
from .ancestry import ancestor_ops
from .blame.cpu_comparison import first_wrong_result
from .blame.culprit import Culprit
from .blame.propagation import BadResult
from .describe import describe_datum, describe_derivative, describe_op, describe_received, describe_unexplained
from .incident import Diagnosis, Incident
from .replay_record import ReplayRecord

_SECONDS_FOR_EARLIER_KERNELS = 0.5


class MadeEarlier(Exception):
    """What the trace took for data is the result of an entry of the tape that was not replayed."""

    def __init__(self, taped: TapedTensor) -> None:
        self.taped = taped


def confirm_culprit(
    culprit: Culprit, incident: Incident, tracer: Tracer, replay: ReplayRecord
) -> tuple[Culprit, Diagnosis]:
    """Describe a culprit. Also return the culprit, since one of its suspects may have turned out to be the op."""
    if culprit.received is not None and culprit.received.producer is not None:
        senders = list(culprit.received.producer.bad_senders or ())
        return culprit, describe_received(culprit.received, senders, (), incident)
    if culprit.datum is not None:
        return culprit, _confirm_datum(culprit.datum, culprit, incident, replay)
    if culprit.derivative is not None:
        return culprit, describe_derivative(culprit.derivative, incident)
    if culprit.result is not None:
        return culprit, _confirm_op(culprit.result, culprit, incident)

    trace_is_complete = tracer.is_live and not tracer.saw_hooks and not tracer.values.has_gaps
    is_only_choice = trace_is_complete and len(culprit.suspects) == 1
    for suspect in culprit.suspects:
        diagnosis = describe_op(suspect, culprit.trail, incident)
        if diagnosis.fault.verdict == "device" or is_only_choice:
            return dataclasses.replace(culprit, result=suspect), diagnosis
    return culprit, _describe_dead_end(culprit, incident)


def _confirm_datum(datum: Value, culprit: Culprit, incident: Incident, replay: ReplayRecord) -> Diagnosis:
    """Describe a datum, unless another rank sent it. Raise MadeEarlier if the tape knows what computed it."""
    tensor = datum.original
    if tensor is None or culprit.is_intended:
        return describe_datum(datum, culprit.trail, incident)

    tape = incident.record.tape
    sender = tape.sender_of(tensor)
    if sender is not None and not tensor.persistable:
        ranks = []
        if sender.rank is not None:
            ranks.append(sender.rank)
        return describe_received(datum, ranks, culprit.trail, incident)

    taped = tape.taped_tensor_of(tensor)
    if taped is None or datum.was_overwritten:
        taped = incident.record.last_write_to(tensor, replay.entries)
    if taped is not None:
        raise MadeEarlier(taped)
    return describe_datum(datum, culprit.trail, incident)


def _confirm_op(result: BadResult, culprit: Culprit, incident: Incident) -> Diagnosis:
    """Describe an op, unless it may have got the value from another rank."""
    diagnosis = describe_op(result, culprit.trail, incident)
    verdict = diagnosis.fault.verdict
    may_have_communicated = any(value.is_distributed for value in result.op.inputs)
    if may_have_communicated and verdict in ("transient", "unknown"):
        return describe_received(result.value, (), [result], incident)
    if verdict in ("math", "precision") and not culprit.is_intended:
        # The op computes correctly, but a wrong kernel before it may have given it those inputs.
        wrong = first_wrong_result(ancestor_ops(result.op.inputs), _SECONDS_FOR_EARLIER_KERNELS)
        if wrong is not None:
            diagnosis.fault.notes.append(say("note.wrong_upstream", op=wrong.op.at_site, device=wrong.op.device))
    return diagnosis


def _describe_dead_end(culprit: Culprit, incident: Incident) -> Diagnosis:
    """Describe a walk that found no culprit. If it ended in backward, name the layer where it did."""
    reason = culprit.reason or ""
    nearest_first = [*culprit.suspects, *culprit.trail]
    if not nearest_first or nearest_first[0].run is None:
        return describe_unexplained(incident, reason)
    diagnosis = describe_unexplained(incident, reason, nearest_first[0].op.layer)
    diagnosis.fault.phase = "backward"
    diagnosis.fault.notes = []
    return diagnosis

"""Adds to a fault its cause, its samples, its loss term, and the chain of ops from the cause to the harm."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Iterable

from ..core import traits
from ..fault import ChainLink, Fault
from ..messages import id_of, say
from ..replay.graph import Op, Value
from ..replay.tracer import Tracer
from .blame.culprit import Culprit, tensor_of_datum
from .blame.propagation import BadResult
from .call_stack import caller_of_library, find_caller
from .cause.evidence import DatumEvidence, OpEvidence
from .cause.explanation import CauseKind, Explanation, set_cause
from .cause.failing_input import FailingInput
from .cause.search import ask_detectors, explain_op
from .drift import find_drifter
from .empty_mask import as_empty_count, find_empty_mask
from .experiments import Experiments, NoEvidence
from .incident import Incident
from .loss_term import find_term
from .remedies import Remedy, RemedyInputs, remedies_for
from .replay_record import ReplayRecord
from .samples import Rows, rows_of, samples_at
from .step_inputs import StepInputs

_MAX_LINKS = 3  # on each side of the culprit

# These causes are not in the batch, but the op may still fail for only some of the samples.
_MAY_HIT_SOME_SAMPLES = (CauseKind.ROUNDING, CauseKind.FORMULA, CauseKind.KERNEL, CauseKind.UNKNOWN)
# These causes may lie in how the samples relate, so that none of them is bad by itself.
_BETWEEN_SAMPLES = ("why.equal_in_batch", "why.singular_batch")


def add_details(
    fault: Fault, culprit: Culprit, incident: Incident, tracer: Tracer, replay: ReplayRecord
) -> list[Remedy]:
    """Fill in the fault's cause, chain and samples, and return the remedies that are worth a trial.

    This needs the trace's values, so it runs before the replay ends. The trials run after that.
    """
    has_op = culprit.result is not None and fault.op is not None
    has_datum = culprit.datum is not None and fault.verdict == "data"
    if not has_op and not has_datum:
        return []
    experiments = Experiments(incident.deadline(replay.seconds))
    step_inputs = StepInputs(tracer.ops, incident)

    op = None
    failing = None
    drifter = None
    if culprit.result is not None:
        op = culprit.result.op
        evidence = OpEvidence(
            incident, experiments, step_inputs, culprit.result, tracer.ops, fault.verdict, tuple(fault.reruns)
        )
        explanation, failing = explain_op(evidence)
        with contextlib.suppress(NoEvidence):
            explanation = as_empty_count(explanation, op, experiments)
        if explanation.kind is CauseKind.ROUNDING:
            drifter = find_drifter(evidence)
    else:
        assert culprit.datum is not None
        explanation = _explain_datum(culprit.datum, fault.subject, incident, experiments, step_inputs)
        if explanation.kind is CauseKind.INITIAL:
            fault.subject = explanation.subject

    rows = None
    with contextlib.suppress(NoEvidence):
        rows = _affected_rows(explanation, failing, experiments, step_inputs, is_datum=op is None)
        empty_mask = find_empty_mask(explanation, experiments, step_inputs)
        if empty_mask is not None:
            explanation, rows = empty_mask
    if _is_every_sample_bad(explanation, rows, step_inputs):
        explanation = dataclasses.replace(explanation, advice=say("advice.every_sample", count=step_inputs.batch_size))
    set_cause(fault, explanation)
    fault.chain = _chain(explanation, op, culprit.trail)
    fault.term = find_term(culprit, incident, tracer)
    if op is not None:
        fault.caller = find_caller(op, tracer.ops, incident.frames)
    else:
        fault.caller = caller_of_library(fault.stack)
    if rows is not None:
        fault.samples = samples_at(rows, step_inputs, incident, replay.entries)
    return remedies_for(RemedyInputs(explanation, op, failing, rows, step_inputs, tracer, drifter))


def _explain_datum(
    datum: Value, name: str | None, incident: Incident, experiments: Experiments, step_inputs: StepInputs
) -> Explanation:
    tensor = tensor_of_datum(datum, incident.registry)
    explanation = ask_detectors(DatumEvidence(incident, experiments, step_inputs, datum, tensor, name))
    if explanation is None:
        return Explanation(CauseKind.UNKNOWN, subject=name)
    return explanation


def _is_every_sample_bad(explanation: Explanation, rows: Rows | None, step_inputs: StepInputs) -> bool:
    """Return whether the cause is in each sample of a batch of several."""
    if rows is None or explanation.kind is not CauseKind.BATCH:
        return False
    if id_of(explanation.why) == "why.non_finite_target":  # it may have been computed from the model's output
        return False
    return len(rows.positions) > 1 and len(rows.positions) == step_inputs.batch_size


def _affected_rows(
    explanation: Explanation,
    failing: FailingInput | None,
    experiments: Experiments,
    step_inputs: StepInputs,
    is_datum: bool,
) -> Rows | None:
    """Find the rows of the batch that hold the cause, or else those at which the op failed."""
    if explanation.value is not None and explanation.mask is not None:
        is_in_data = is_datum or _is_in_batch_itself(explanation, step_inputs)
        return rows_of(experiments, step_inputs, explanation.value, explanation.mask, is_in_data)
    if failing is not None and explanation.allows_trials and explanation.kind in _MAY_HIT_SOME_SAMPLES:
        return rows_of(experiments, step_inputs, failing.value, failing.mask)
    return None


def _is_in_batch_itself(explanation: Explanation, step_inputs: StepInputs) -> bool:
    if explanation.kind is not CauseKind.BATCH or explanation.value is None:
        return False
    if id_of(explanation.why) in _BETWEEN_SAMPLES:
        return False
    return step_inputs.starts_the_batch(explanation.value)


def _chain(explanation: Explanation, culprit: Op | None, trail: Iterable[BadResult]) -> list[ChainLink]:
    """List the main stations of the value: its cause, the ops before the culprit, the culprit, and the ops after it."""
    links = []
    if explanation.subject and explanation.op is None:
        links.append(ChainLink("cause", explanation.subject))

    before = _distinct_ops([explanation.op, *explanation.path], culprit)
    nearest = _computing_ops(before[1:])[-(_MAX_LINKS - 1) :]
    for op in before[:1] + nearest:
        if op is explanation.op:
            links.append(_link("cause", op))
        else:
            links.append(_link("passed", op))

    if culprit is not None:
        links.append(_link("culprit", culprit))

    after = _distinct_ops([result.op for result in trail], culprit)
    for op in _computing_ops(after)[:_MAX_LINKS]:
        links.append(_link("spread", op))
    return links


def _distinct_ops(ops: Iterable[Op | None], left_out: Op | None) -> list[Op]:
    return [op for op in dict.fromkeys(ops) if op is not None and op is not left_out]


def _computing_ops(ops: Iterable[Op]) -> list[Op]:
    """Leave out the ops that only move elements."""
    return [op for op in ops if op.name not in traits.MOVERS]


def _link(role: str, op: Op) -> ChainLink:
    name = op.api or op.name
    if op.site is None:
        return ChainLink(role, name)
    return ChainLink(role, name, op.site.file, op.site.line)

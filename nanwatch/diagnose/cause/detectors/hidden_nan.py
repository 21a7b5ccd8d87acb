"""Detects an op that turned NaN into a number at which a later op fails, as `relu` turns it into 0."""

from __future__ import annotations

from ....replay.graph import NAN, Op, Value
from ..evidence import EdgeEvidence, TraceEvidence, WalkEnd
from ..explanation import CauseKind, Explanation, explain, name_with_place


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.HIDDEN_NAN:
        return None
    assert evidence.source is not None
    return explain_hidden(evidence, evidence.op, evidence.source, evidence.number).through(evidence.path)


def explain_hidden(evidence: TraceEvidence, op: Op, bad_input: Value, number: float) -> Explanation:
    """Say that `op` made `number` from a non-finite input, and where that came from if it is known."""
    origin = bad_input.source
    kind_of_value = "NaN" if bad_input.bad & NAN else "Inf"
    if evidence.step_inputs.starts_the_batch(origin):
        name = evidence.step_inputs.name_of(origin)
        explanation = explain(
            CauseKind.BATCH, "hidden_from_batch", op, name, kind_of_value=kind_of_value, result=number
        )
        return explanation.in_elements(origin, evidence.experiments.array(origin).bad())
    if origin.producer is not None and not any(value.bad for value in origin.producer.inputs):
        maker = name_with_place(origin.producer)
        return explain(CauseKind.UNKNOWN, "hidden_from_op", op, kind_of_value=kind_of_value, result=number, maker=maker)
    return explain(CauseKind.UNKNOWN, "hidden", op, kind_of_value=kind_of_value, result=number)

"""Finds the ops that turned a non-finite value into a number: to warn of them, or as the cause of a later fault."""

from __future__ import annotations

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES
from ..messages import say
from ..replay.graph import NAN, Op, Value
from ..replay.tracer import Tracer
from .cause.explanation import CauseKind, Explanation, described, explain
from .experiments import Experiments, is_real
from .step_inputs import StepInputs


def _where(op: Op) -> str:
    place = say("op_in", op=op.name, layer=op.layer.name) if op.layer is not None and op.layer.name else op.name
    return f"{place} ({op.site})" if op.site else place


def swallowed_nans(trace: Tracer, step: int) -> dict[str, str]:
    """A message for each place. A NaN that the program masks on purpose, with `where` say, gets none."""
    messages = {}
    for op in trace.ops:
        tainted = [value for value in op.inputs if value.bad & NAN]
        if op.name in traits.SWALLOWERS and tainted and not op.outputs[0].bad & NAN:
            maker = tainted[0].source.producer
            if maker is None:
                messages[_where(op)] = say("swallowed.given", op=_where(op), step=step)
            else:
                messages[_where(op)] = say("swallowed.made", op=_where(op), step=step, maker=_where(maker))
    return messages


def hidden_as_largest(value: Value, roles: StepInputs, experiments: Experiments) -> Explanation | None:
    """Some pooling makes the lowest number of NaN, and `nan_to_num` the largest of Inf. A later op then overflows."""
    while value.producer is not None and not value.bad and is_real(value):
        op, given = value.producer, list(filter(is_real, value.producer.inputs))
        tainted = [source for source in given if source.bad]
        if tainted and value.peak >= 0.999 * FLOAT_TYPES[value.dtype][1]:
            data = experiments.array(value).data.ravel()
            return hidden_by(op, tainted[0], float(data[np.abs(data).argmax()]), roles, experiments)
        if not given:
            break
        value = max(given, key=lambda source: source.peak)
    return None


def hidden_by(op: Op, source: Value, result: float, roles: StepInputs, experiments: Experiments) -> Explanation:
    """`op` has made a number of a non-finite input, and a later op fails at that number."""
    origin, kind = source.source, "NaN" if source.bad & NAN else "Inf"
    if roles.starts_the_batch(origin):
        finding = explain(
            CauseKind.BATCH, "hidden_from_batch", op, roles.name_of(origin), kind_of_value=kind, result=result
        )
        finding.value, finding.mask = origin, experiments.array(origin).bad()
        return finding
    if origin.producer is not None and not any(each.bad for each in origin.producer.inputs):
        maker = described(origin.producer)
        return explain(CauseKind.UNKNOWN, "hidden_from_op", op, kind_of_value=kind, result=result, maker=maker)
    return explain(CauseKind.UNKNOWN, "hidden", op, kind_of_value=kind, result=result)

"""Detects values that grow within one step, through the turns of a loop or through many layers."""

from __future__ import annotations

from collections import Counter

from ....core import traits
from ....replay.graph import Op, Value
from ...experiments import is_real
from ...step_inputs import InputKind
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain
from ..largest_inputs import LARGE

_MIN_REPEATS = 4
_MIN_GROWTH = 1e3
_ONE_JUMP = 0.7  # growth is one jump if a single repeat makes this power of it


def detect(evidence: SizeEvidence) -> Explanation | None:
    if not evidence.is_overflow:
        return None
    return _in_rnn(evidence) or _in_forward(evidence) or _in_backward(evidence)


def _in_rnn(evidence: SizeEvidence) -> Explanation | None:
    """Detect growth inside Paddle's `rnn`, which runs all the time steps as one op."""
    op = evidence.about_op.op
    if evidence.largest_inputs is not None and op.name != "rnn":
        op = evidence.largest_inputs.amplifier
    if op.name != "rnn":
        return None
    peak = max(value.peak for value in op.inputs)
    run = evidence.about_op.result.run
    if op is evidence.about_op.op and run is not None:
        peak = max([peak, *[gradient.peak for gradient in op.upstream(run).values()]])
    if peak >= LARGE:
        return None
    return explain(CauseKind.CARRIED_STATE, "grew_in_rnn", op, peak=peak, count=op.inputs[0].shape[0])


def _in_forward(evidence: SizeEvidence) -> Explanation | None:
    largest = evidence.largest_inputs
    if largest is None or largest.start is not None:
        return None
    ops = _repeats_in(largest.ops)
    return _explain_growth(evidence, ops, [op.outputs[0].peak for op in ops], "grew")


def _in_backward(evidence: SizeEvidence) -> Explanation | None:
    """Follow the largest gradient from the culprit towards the loss."""
    run = evidence.about_op.result.run
    if run is None:
        return None
    chain: list[Op] = []
    peaks: dict[Op, float] = {}
    candidates = [evidence.about_op.op]
    while candidates:
        for op in candidates:
            peaks[op] = max([gradient.peak for gradient in op.upstream(run).values()], default=0.0)
        op = max(candidates, key=lambda each: peaks[each])
        if peaks[op] < LARGE:
            break
        chain.insert(0, op)
        candidates = [each for output in op.outputs for each in output.consumers if each.time > op.time]
    ops = _repeats_in(chain)
    return _explain_growth(evidence, ops, [peaks[op] for op in ops], "gradient_grew")


def _repeats_in(chain: list[Op]) -> list[Op]:
    """List the runs of the op that occurs most often in a chain. A matrix product is preferred."""
    computing = [op for op in chain if op.name not in traits.MOVERS | traits.PICKERS]
    products = [op for op in computing if op.name in traits.DENSE]
    for ops in (products, computing):
        for place, count in Counter(op.place for op in ops).most_common(1):
            if count >= _MIN_REPEATS:
                return [op for op in ops if op.place == place]
    if len(products) >= _MIN_REPEATS:
        return products
    return []


def _explain_growth(evidence: SizeEvidence, ops: list[Op], peaks: list[float], prefix: str) -> Explanation | None:
    if not ops or min(peaks) <= 0:
        return None
    growth = peaks[-1] / peaks[0]
    largest_jump = max(after / before for before, after in zip(peaks, peaks[1:]))
    if growth < _MIN_GROWTH or largest_jump > growth**_ONE_JUMP:
        return None
    fields = {"first": peaks[0], "last": peaks[-1], "count": len(ops)}
    if len({_weight_of(op, evidence) for op in ops}) == 1:
        return explain(CauseKind.CARRIED_STATE, f"{prefix}_in_loop", ops[0], None, **fields)
    return explain(CauseKind.WEIGHTS, f"{prefix}_with_depth", ops[0], None, **fields)


def _weight_of(op: Op, evidence: SizeEvidence) -> Value | None:
    """Return the op's weight. The turns of a loop all use the same one, or none."""
    for value in op.inputs:
        if is_real(value) and value.producer is None and evidence.step_inputs.kind_of(value) is InputKind.WEIGHT:
            return value
    return None

"""Compares one op with the reference, and separates the error that it makes from the error that it inherits."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ..core.arrays import Array
from ..core.calls import OpCall, RerunResult, Target
from ..replay.rerun import CannotRerun
from . import rounding
from .data import ComparedOp
from .op_error import ErrorMeter, OpError
from .recording import RecordedOp
from .reference import Reference
from .rounding import comparable, distance, magnitude

NOTICEABLE = 1e-3  # a smaller difference is not worth explaining


class WorstResult(NamedTuple):
    """Holds the result of an op with the worst error of its own, and the call that gave it."""

    call: OpCall
    target: Target
    actual: Array


class Measurement(NamedTuple):
    """Holds the row of the report for one op in one pass. It has no evidence if no result could be compared."""

    row: ComparedOp
    worst_result: WorstResult | None = None


class _ResultErrors(NamedTuple):
    """Holds the figures of one output or gradient. They are described in ComparedOp."""

    worst_result: WorstResult
    own: OpError
    absolute: float
    relative: float
    gain: float
    swell: float


class OpComparer:
    """Compares the ops that `device` ran with the reference. It must get them in the order in which they ran."""

    def __init__(self, device: str, against: str) -> None:
        self._device = device
        self._against = against
        self._reference = Reference(against)

    def compare(self, op: RecordedOp, backward: bool) -> Measurement:
        """Compare the forward or the backward of one op."""
        row = _empty_row(op, backward)
        if op.call is None:
            return Measurement(row)
        call = op.call
        actual_results = op.gradients
        if not backward:
            call = dataclasses.replace(call, seeds={})
            actual_results = op.outputs

        try:
            reference_call = self._reference.own_call(op, call)
            reference_outcome = self._reference.run(op, reference_call, backward)
            row = dataclasses.replace(row, inherited=_inherited_difference(reference_call, call))
            meter = ErrorMeter(call, self._device, self._against)
        except CannotRerun as error:
            return Measurement(dataclasses.replace(row, skipped=f"it could not be run here ({error})"))

        results = []
        for index, actual in enumerate(actual_results):
            target = Target(backward, index)
            if actual is not None and comparable(actual, target.of(reference_outcome)):
                worst_result = WorstResult(call, target, actual)
                results.append(_measure_result(worst_result, meter, reference_outcome, row.inherited))
        return _summarize(row, results)


def _empty_row(op: RecordedOp, backward: bool) -> ComparedOp:
    """Return a row that names an op, and has no figures yet."""
    info = op.node
    phase = "backward" if backward else "forward"
    return ComparedOp(info.name, info.layer, info.file, info.line, phase, info.source, skipped=info.skipped)


def _inherited_difference(reference_call: OpCall, call: OpCall) -> float:
    """Return the largest difference between the inputs and seeds of the two sides."""
    pairs = [*zip(reference_call.inputs, call.inputs), *zip(reference_call.seeds.values(), call.seeds.values())]
    differences = [distance(reference, actual) for reference, actual in pairs if reference is not actual]
    return max(differences, default=0.0)


def _measure_result(
    worst_result: WorstResult, meter: ErrorMeter, reference_outcome: RerunResult, inherited: float
) -> _ResultErrors:
    """Measure one output or gradient of an op, whose inputs differ from the reference's by `inherited`."""
    call, target, actual = worst_result
    own = meter.measure(target, actual)
    reference = target.of(reference_outcome)
    reference_size = magnitude(reference)
    absolute = distance(actual, reference)
    # A sum of n terms grows by the square root of n. That does not count as amplifying.
    expected_growth = math.sqrt(rounding.terms(call, target, actual))

    swell = 0.0
    seed_size = max((magnitude(seed) for seed in call.seeds.values()), default=0.0)
    if seed_size:
        swell = magnitude(actual) / expected_growth / seed_size

    gain = 0.0
    is_noticeable = absolute > NOTICEABLE * min(1, reference_size)
    if 0 < inherited < math.inf and is_noticeable:
        own_difference = distance(actual, target.of(meter.exact))
        passed_on = absolute - own_difference - own.allowed * reference_size
        if math.isfinite(passed_on):
            gain = passed_on / expected_growth / inherited
    return _ResultErrors(worst_result, own, absolute, rounding.relative(absolute, reference_size), gain, swell)


def _summarize(row: ComparedOp, results: list[_ResultErrors]) -> Measurement:
    """Give a row the worst figures among the results of its op.

    The op's own error is that of the first result which is wrong. If none is, it is the largest one.
    """
    worst_result = None
    for result in results:
        own = result.own
        if row.cause is None and (own.cause or own.relative >= row.made):
            row = dataclasses.replace(row, made=own.relative, allowed=own.allowed, cause=own.cause)
            worst_result = result.worst_result
        if result.absolute > row.absolute:
            row = dataclasses.replace(row, absolute=result.absolute, relative=result.relative)
        row = dataclasses.replace(row, gain=max(row.gain, result.gain), swell=max(row.swell, result.swell))
    return Measurement(row, worst_result)

"""The order in which a cause is looked for. With no evidence it is unknown: a wrong cause is worse than none."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import numpy as np

from ...core import traits
from ...fault import Fault
from ...messages import say
from ...replay.graph import Op, Value
from ..blame.cpu_comparison import lineage
from ..blame.propagation import Hop
from ..experiments import Bench, NoEvidence
from ..incident import Incident
from ..step_inputs import Role, Roles
from ..swallowed import hidden_as_largest
from .element_walk import Descent, too_few_in
from .explanation import Finding, Kind, found
from .failing_input import Failing, Nature, failing_input
from .growth import Magnitudes
from .rounding import rounding_behind
from .true_result import true_result

_NEARBY_OPS = 6


class Explanation(NamedTuple):
    finding: Finding
    failing: Failing | None = None


def explain_op(
    bench: Bench, roles: Roles, incident: Incident, hop: Hop, ops: Sequence[Op], fault: Fault
) -> Explanation:
    op, finding, failing = hop.op, None, None
    if fault.verdict == "device":
        return Explanation(found(Kind.KERNEL, "device_kernel", op, device=op.device))
    if not any(run.where == "cpu" and run.outcome in ("NaN", "Inf") for run in fault.reruns):  # experiments run there
        return Explanation(Finding(Kind.UNKNOWN))
    with np.errstate(all="ignore"):
        with contextlib.suppress(NoEvidence):
            finding = _made_before_training(roles, incident, hop) or _wrong_kernel(bench, hop, ops)
        if finding is not None and finding.kind is Kind.KERNEL:
            finding = Magnitudes(bench, roles, incident, op.inputs).divergence() or finding
        with contextlib.suppress(NoEvidence):
            failing = failing_input(bench, hop, fault.verdict == "precision")
            finding = finding or (_why(bench, roles, incident, hop, failing) if failing else _whatever_the_values(op))
        if finding is None and failing is None and fault.verdict == "precision":  # the journal alone may tell
            with contextlib.suppress(NoEvidence):
                finding = Magnitudes(bench, roles, incident, _given(hop, ops)).of_history_or_batch(is_overflow=True)
    return Explanation(finding or Finding(Kind.UNKNOWN), failing)


def _made_before_training(roles: Roles, incident: Incident, hop: Hop) -> Finding | None:
    is_constant = not roles[hop.result] & ~Role.TABLE and hop.run is None
    if is_constant and hop.op.taped_at is not None and hop.op.taped_at < incident.run_history.first_call_at:
        return found(Kind.INITIAL, "made_before", hop.op)
    return None


def _wrong_kernel(bench: Bench, hop: Hop, ops: Sequence[Op]) -> Finding | None:
    result = None if too_few_in([hop.op]) else true_result(bench, hop, ops)
    if result is None:
        return None
    return found(Kind.KERNEL, "wrong_value" if hop.run is None else "wrong_slope", hop.op, result=result)


def _whatever_the_values(op: Op) -> Finding | None:
    """No other values would have helped, so it is the op's shapes or its constants."""
    nearby = list(lineage(op.inputs))[:_NEARBY_OPS]
    few = too_few_in([op, *(each for each in nearby if each.site == op.site or op.name == "divide")])
    if few is None and op.name in traits.IGNORERS:
        return found(Kind.TOO_FEW, "no_elements", op)
    if few is not None:
        return few
    if op.computes_with_infinity:
        return found(Kind.FORMULA, "infinite_constant", op)
    if op.has_non_finite_attribute():  # what Python computed it from cannot be seen
        return found(Kind.UNKNOWN, "bad_number", op)
    return None


def _given(hop: Hop, ops: Sequence[Op]) -> list[Value]:
    """A gradient comes from all of the step."""
    return [*hop.op.inputs, *(value for op in ops for value in op.inputs if hop.run is not None)]


def _why(bench: Bench, roles: Roles, incident: Incident, hop: Hop, failing: Failing) -> Finding | None:
    op = hop.op
    if np.isnan(failing.elements).any():
        return None
    if failing.nature in (Nature.HUGE, Nature.TINY):
        magnitudes = Magnitudes(bench, roles, incident, _given(hop, incident.traced))
        hidden = hidden_as_largest(failing.value, roles, bench)
        if hidden is not None:
            return magnitudes.divergence() or hidden
        finding = magnitudes.of_history_or_batch(is_overflow=True)
        return finding or (None if failing.value.gradient_of else magnitudes.of_this_step(failing, op))
    if np.isinf(failing.elements).any() and op.name in traits.ELEMENTWISE | traits.DENSE:
        return found(Kind.FORMULA, "mask_in_arithmetic", op)

    finding = None
    with contextlib.suppress(NoEvidence):
        finding = rounding_behind(bench, hop, failing)
    if finding is None:
        descent = Descent(bench, roles, incident, hop, failing)
        finding = descent.from_edge() if failing.nature is Nature.EDGE else descent.from_outside()
    if finding is not None and finding.kind is Kind.ROUNDING:  # an op saturates for a reason
        with contextlib.suppress(NoEvidence):
            deeper = Magnitudes(bench, roles, incident, [failing.value]).of_history_or_batch(is_overflow=False)
            if deeper is not None and finding.op is not None:
                deeper.path = [finding.op, *finding.path]
                return deeper
    return finding


def explain_datum(roles: Roles, incident: Incident, datum: Value, mask: np.ndarray | None, name: str | None) -> Finding:
    """No op made it."""
    role, is_made_as_batch = roles[datum], datum.producer is not None and datum.original is None
    if role == Role.BATCH or is_made_as_batch:
        is_sure = is_made_as_batch or roles.is_surely_batch(datum)
        finding = found(Kind.BATCH, "non_finite_batch" if is_sure else "non_finite_target", None, name)
        finding.value, finding.mask = datum, mask
        return finding
    is_old_table = role is Role.TABLE and not incident.run_history.is_new(datum.original)
    if is_old_table or (role is Role.WEIGHT and incident.run_history.was_bad_from_start(datum.original)):
        return found(
            Kind.INITIAL, "non_finite_table", None, roles.name_of(datum) or say("of_shape", shape=str(datum.shape))
        )
    return Finding(Kind.UNKNOWN, subject=name)

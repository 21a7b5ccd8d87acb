"""The order in which a cause is looked for. With no evidence it is unknown: a wrong cause is worse than none."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, Sequence

import numpy as np

from ...core import traits
from ...fault import Fault
from ...messages import say
from ...replay.graph import Op, Value
from ..blame.cpu_comparison import ancestor_ops
from ..blame.propagation import BadResult
from ..experiments import Experiments, NoEvidence
from ..incident import Incident
from ..step_inputs import InputKind, StepInputs
from ..swallowed import hidden_as_largest
from .element_walk import ElementWalk, too_few_in
from .explanation import CauseKind, Explanation, explain
from .failing_input import FailingInput, FailureMode, failing_input
from .growth import Magnitudes
from .rounding import rounding_behind
from .true_result import true_result

_NEARBY_OPS = 6


class OpCause(NamedTuple):
    finding: Explanation
    failing: FailingInput | None = None


def explain_op(
    experiments: Experiments, roles: StepInputs, incident: Incident, hop: BadResult, ops: Sequence[Op], fault: Fault
) -> OpCause:
    op, finding, failing = hop.op, None, None
    if fault.verdict == "device":
        return OpCause(explain(CauseKind.KERNEL, "device_kernel", op, device=op.device))
    if not any(run.where == "cpu" and run.outcome in ("NaN", "Inf") for run in fault.reruns):  # experiments run there
        return OpCause(Explanation(CauseKind.UNKNOWN))
    with np.errstate(all="ignore"):
        with contextlib.suppress(NoEvidence):
            finding = _made_before_training(roles, incident, hop) or _wrong_kernel(experiments, hop, ops)
        if finding is not None and finding.kind is CauseKind.KERNEL:
            finding = Magnitudes(experiments, roles, incident, op.inputs).divergence() or finding
        with contextlib.suppress(NoEvidence):
            failing = failing_input(experiments, hop, fault.verdict == "precision")
            finding = finding or (
                _why(experiments, roles, incident, hop, failing) if failing else _whatever_the_values(op)
            )
        if finding is None and failing is None and fault.verdict == "precision":  # the journal alone may tell
            with contextlib.suppress(NoEvidence):
                finding = Magnitudes(experiments, roles, incident, _given(hop, ops)).of_history_or_batch(
                    is_overflow=True
                )
    return OpCause(finding or Explanation(CauseKind.UNKNOWN), failing)


def _made_before_training(roles: StepInputs, incident: Incident, hop: BadResult) -> Explanation | None:
    is_constant = not roles[hop.result] & ~InputKind.TABLE and hop.run is None
    if is_constant and hop.op.taped_at is not None and hop.op.taped_at < incident.run_history.first_call_at:
        return explain(CauseKind.INITIAL, "made_before", hop.op)
    return None


def _wrong_kernel(experiments: Experiments, hop: BadResult, ops: Sequence[Op]) -> Explanation | None:
    result = None if too_few_in([hop.op]) else true_result(experiments, hop, ops)
    if result is None:
        return None
    return explain(CauseKind.KERNEL, "wrong_value" if hop.run is None else "wrong_slope", hop.op, result=result)


def _whatever_the_values(op: Op) -> Explanation | None:
    """No other values would have helped, so it is the op's shapes or its constants."""
    nearby = list(ancestor_ops(op.inputs))[:_NEARBY_OPS]
    few = too_few_in([op, *(each for each in nearby if each.site == op.site or op.name == "divide")])
    if few is None and op.name in traits.IGNORERS:
        return explain(CauseKind.TOO_FEW, "no_elements", op)
    if few is not None:
        return few
    if op.computes_with_infinity:
        return explain(CauseKind.FORMULA, "infinite_constant", op)
    if op.has_non_finite_attribute():  # what Python computed it from cannot be seen
        return explain(CauseKind.UNKNOWN, "bad_number", op)
    return None


def _given(hop: BadResult, ops: Sequence[Op]) -> list[Value]:
    """A gradient comes from all of the step."""
    return [*hop.op.inputs, *(value for op in ops for value in op.inputs if hop.run is not None)]


def _why(
    experiments: Experiments, roles: StepInputs, incident: Incident, hop: BadResult, failing: FailingInput
) -> Explanation | None:
    op = hop.op
    if np.isnan(failing.elements).any():
        return None
    if failing.mode in (FailureMode.HUGE, FailureMode.TINY):
        magnitudes = Magnitudes(experiments, roles, incident, _given(hop, incident.traced))
        hidden = hidden_as_largest(failing.value, roles, experiments)
        if hidden is not None:
            return magnitudes.divergence() or hidden
        finding = magnitudes.of_history_or_batch(is_overflow=True)
        return finding or (None if failing.value.gradient_of else magnitudes.of_this_step(failing, op))
    if np.isinf(failing.elements).any() and op.name in traits.ELEMENTWISE | traits.DENSE:
        return explain(CauseKind.FORMULA, "mask_in_arithmetic", op)

    finding = None
    with contextlib.suppress(NoEvidence):
        finding = rounding_behind(experiments, hop, failing)
    if finding is None:
        descent = ElementWalk(experiments, roles, incident, hop, failing)
        finding = descent.from_edge() if failing.mode is FailureMode.EDGE else descent.from_outside()
    if finding is not None and finding.kind is CauseKind.ROUNDING:  # an op saturates for a reason
        with contextlib.suppress(NoEvidence):
            deeper = Magnitudes(experiments, roles, incident, [failing.value]).of_history_or_batch(is_overflow=False)
            if deeper is not None and finding.op is not None:
                deeper.path = [finding.op, *finding.path]
                return deeper
    return finding


def explain_datum(
    roles: StepInputs, incident: Incident, datum: Value, mask: np.ndarray | None, name: str | None
) -> Explanation:
    """No op made it."""
    role, is_made_as_batch = roles[datum], datum.producer is not None and datum.original is None
    if role == InputKind.BATCH or is_made_as_batch:
        is_sure = is_made_as_batch or roles.is_surely_batch(datum)
        finding = explain(CauseKind.BATCH, "non_finite_batch" if is_sure else "non_finite_target", None, name)
        finding.value, finding.mask = datum, mask
        return finding
    is_old_table = role is InputKind.TABLE and not incident.run_history.is_new(datum.original)
    if is_old_table or (role is InputKind.WEIGHT and incident.run_history.was_bad_from_start(datum.original)):
        return explain(
            CauseKind.INITIAL, "non_finite_table", None, roles.name_of(datum) or say("of_shape", shape=str(datum.shape))
        )
    return Explanation(CauseKind.UNKNOWN, subject=name)

"""Adds to a diagnosis the cause, the samples, the chain from cause to harm, and the trials that are worth making."""

from __future__ import annotations

import contextlib

import numpy as np

from ..core import traits
from ..fault import Cause, ChainLink, Fault
from ..replay.graph import Op, Value
from ..replay.tracer import Tracer
from .blame.walk import Culprit
from .cause.explanation import CauseKind, Explanation
from .cause.search import explain_datum, explain_op
from .experiments import Experiments, NoEvidence
from .incident import Diagnosis, Incident
from .samples import Rows, rows_of, samples_at
from .step_inputs import InputKind, StepInputs
from .trials import Plan, plans_for, without_samples

_MAX_LINKS = 3  # on either side of the culprit


def add_details(culprit: Culprit, diagnosis: Diagnosis, incident: Incident, tracer: Tracer) -> None:
    """It needs the trace's values, so it runs before the replay ends. The trials run after that."""
    fault, hop, datum = diagnosis.fault, culprit.hop, culprit.datum
    if (hop is None or fault.op is None) and (datum is None or fault.verdict != "data"):
        return
    incident.traced = tracer.ops
    experiments, roles, failing = Experiments(incident.deadline), StepInputs(tracer.ops, incident), None
    if hop is not None:
        finding, failing = explain_op(experiments, roles, incident, hop, tracer.ops, fault)
    else:
        assert datum is not None
        finding = explain_datum(roles, incident, datum, _bad_elements(experiments, datum), fault.subject)
        fault.subject = finding.subject if finding.kind is CauseKind.INITIAL else fault.subject
    set_cause(fault, finding)
    failed = None if hop is None else hop.op
    fault.chain = _chain(finding, failed, [each.op for each in culprit.trail if each is not hop])

    rows = None
    with contextlib.suppress(NoEvidence):
        if finding.value is not None and finding.mask is not None:
            rows = rows_of(experiments, roles, finding.value, finding.mask, is_datum=hop is None)
        elif failing is not None and finding.kind in (
            CauseKind.ROUNDING,
            CauseKind.FORMULA,
            CauseKind.KERNEL,
            CauseKind.UNKNOWN,
        ):
            rows = rows_of(experiments, roles, failing.value, failing.mask)
    fault.samples = samples_at(rows, roles, incident) if rows else []
    without = _without(rows, roles, tracer) if rows else None
    diagnosis.plans = plans_for(finding, failed, failing, without, tracer.ops)


def _bad_elements(experiments: Experiments, value: Value) -> np.ndarray | None:
    with contextlib.suppress(NoEvidence):
        return experiments.array(value).bad()
    return None


def set_cause(fault: Fault, finding: Explanation) -> None:
    fault.cause, fault.advice = Cause(finding.kind.value, subject=finding.subject, why=finding.why), finding.advice
    op = finding.op
    if op is not None:
        fault.cause.op, fault.cause.layer = op.name, None if op.layer is None else op.layer.name
        fault.cause.file, fault.cause.line = (op.site.file, op.site.line) if op.site else (None, None)


def _without(rows: Rows, roles: StepInputs, tracer: Tracer) -> Plan | None:
    """Where the batch was cut from a larger tensor, the rows are left out of that."""
    batch = {id(leaf.original) for leaf in tracer.values.leaves if roles[leaf] in (InputKind.BATCH, InputKind.CARRIED)}
    is_cut = rows.start is not None and rows.start.shape[0] != roles.batch_size
    if not is_cut:
        return without_samples(rows.positions, roles.batch_size or 0, batch, tracer.ops)
    assert rows.start is not None
    plan = without_samples(list(rows.in_start), rows.start.shape[0], batch, tracer.ops)
    return plan and plan._replace(ways=plan.ways[1:])


def _chain(finding: Explanation, culprit: Op | None, later: list[Op]) -> list[ChainLink]:
    before = [op for op in dict.fromkeys([finding.op, *finding.path]) if op is not None and op is not culprit]
    before = before[:1] + [op for op in before[1:] if op.name not in traits.MOVERS][-(_MAX_LINKS - 1) :]
    after = [op for op in dict.fromkeys(later) if op.name not in traits.MOVERS and op is not culprit][:_MAX_LINKS]
    links = [_link("cause" if op is finding.op else "passed", op) for op in before]
    if finding.subject and finding.op is None:
        links.insert(0, ChainLink("cause", finding.subject))
    return links + ([_link("culprit", culprit)] if culprit else []) + [_link("spread", op) for op in after]


def _link(role: str, op: Op) -> ChainLink:
    return ChainLink(role, op.api or op.name, op.site and op.site.file, op.site and op.site.line)

"""Detects a loss whose targets break its precondition, such as a mask of 0 and 255 in a binary cross entropy."""

from __future__ import annotations

import contextlib

from ....core import traits
from ....messages import say
from ....replay.graph import Value
from ...ancestry import ancestor_ops, ancestor_values
from ...experiments import NoEvidence, before_broadcast
from ...step_inputs import InputKind, StepInputs
from ..evidence import GrowthEvidence, OpEvidence
from ..explanation import CauseKind, Explanation, name_with_place
from ..loss_effect import effect_on_loss
from ..loss_targets import BrokenTarget, broken_target_of


def detect(evidence: GrowthEvidence) -> Explanation | None:
    step = evidence.step
    if step is None:
        return None
    for op in step.traced_ops:
        with contextlib.suppress(NoEvidence):  # the detectors after this one need no experiment
            broken = broken_target_of(op, step.experiments, step.step_inputs)
            if broken is not None and _is_to_blame(broken, evidence, step):
                return _explain(broken, evidence, step.step_inputs)
    return None


def _is_to_blame(broken: BrokenTarget, evidence: GrowthEvidence, step: OpEvidence) -> bool:
    if broken.is_slight and not evidence.has_negative_loss:
        return False
    if not evidence.has_diverged and evidence.symptom.op not in list(ancestor_ops(broken.op.inputs)):
        return False  # the op that rounded has no part in this loss
    # A program may mark missing labels with such a number, and mask them later.
    term = broken.op.outputs[-1]
    return effect_on_loss(term, before_broadcast(broken.mask, term.shape), step.experiments, step.step_inputs) != 0


def _explain(broken: BrokenTarget, evidence: GrowthEvidence, step_inputs: StepInputs) -> Explanation:
    """Blame the batch if it supplied the targets, and else the op that computed them."""
    source = _source_of(broken, step_inputs)
    loss = name_with_place(broken.op)
    if broken.op.name == "multiply":
        loss = say("written_out_loss", op=loss)
    fields = {"loss": loss, "result": broken.number}
    if source.producer is None or step_inputs.starts_the_batch(source):
        name = step_inputs.name_of(source)
        return evidence.explain(CauseKind.BATCH, broken.rule, broken.op, name, target=name or say("a_target"), **fields)
    maker = name_with_place(source.producer)
    return evidence.explain(CauseKind.FORMULA, f"computed_{broken.rule}", broken.op, None, maker=maker, **fields)


def _source_of(broken: BrokenTarget, step_inputs: StepInputs) -> Value:
    """Find the part of the batch that already holds the target's largest value, or else the last op that computes."""
    value = broken.target
    if broken.rule == "target_range" and broken.number > 1 and not step_inputs.depends_on(value, InputKind.WEIGHT):
        for ancestor in ancestor_values([value]):
            if step_inputs.starts_the_batch(ancestor) and ancestor.peak == broken.number:
                return ancestor
    while value.producer is not None and not step_inputs.starts_the_batch(value):
        op = value.producer
        if op.name not in traits.MOVERS | traits.PICKERS or not op.inputs:
            break
        value = max(op.inputs, key=lambda each: each.peak)
    return value

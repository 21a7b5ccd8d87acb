"""Traces a selection of no elements back to the part of the batch that made its mask, and to the samples."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from ..core import traits
from ..core.trees import leaves
from ..messages import id_of, say
from ..replay.graph import Op, Value
from .ancestry import ancestor_ops, ancestor_values
from .cause.explanation import CauseKind, Explanation, explain, name_with_place
from .experiments import Experiments, is_float
from .samples import Rows, rows_at
from .step_inputs import InputKind, StepInputs

_NEARBY_OPS = 24
_LOSSES_THAT_IGNORE = traits.IGNORERS | {"cross_entropy_with_softmax"}
_CUTS = traits.PICKERS | {"split", "split_with_num", "unbind", "unstack"}
_KEEP_ALL_ELEMENTS = (traits.ELEMENTWISE | traits.MOVERS | traits.REDUCTIONS) - _CUTS
_MAKE_MASKS = frozenset(["equal", "not_equal", "greater_than", "greater_equal", "less_than", "less_equal", "one_hot"])
_KEEP_A_SCALAR = ("cast", "assign", "detach", "reshape", "squeeze", "unsqueeze")
_LOGIC_PREFIXES = ("logical_", "bitwise_")


class EmptyMask(NamedTuple):
    """A cause that names the part of the batch, with its samples if they are known."""

    explanation: Explanation
    rows: Rows | None


def find_empty_mask(explanation: Explanation, experiments: Experiments, step_inputs: StepInputs) -> EmptyMask | None:
    """Improve on a cause that says only that nothing was selected. Return None if the batch did not decide that."""
    op = explanation.op
    if op is None or id_of(explanation.why) not in ("why.empty_count", "why.no_elements"):
        return None
    is_count = id_of(explanation.why) == "why.empty_count"
    mask = _mask_of(op, is_count)
    if mask is None:
        return None
    if is_count and experiments.array(mask).data.any():  # one of several counts is 0, as for a class that is absent
        return None
    label = None
    if op.name in traits.IGNORERS or not step_inputs.depends_only_on(mask, InputKind.BATCH):
        ignored = _ignored_labels(mask, experiments)
        if ignored is None:
            return None
        mask, label = ignored
    if not step_inputs.depends_only_on(mask, InputKind.BATCH):
        return None

    parts = [value for value in ancestor_values([mask]) if step_inputs.starts_the_batch(value)]
    names = [name for name in map(step_inputs.name_of, parts) if name]
    subject = ", ".join(dict.fromkeys(names)) or None
    better = explain(CauseKind.TOO_FEW, "empty_mask", op, subject)
    why = better.why
    if label is not None:
        why = say("why.all_ignored", subject=subject or say("a_tensor"), label=label, op=name_with_place(op))

    rows = _rows_behind(mask, parts, experiments, step_inputs)
    advice = explanation.advice
    if rows is not None:
        advice = better.advice
    return EmptyMask(dataclasses.replace(explanation, why=why, advice=advice, subject=subject), rows)


def as_empty_count(explanation: Explanation, culprit: Op, experiments: Experiments) -> Explanation:
    """Recognize a division by a count of 0 that is made in whole numbers, which the detectors cannot follow."""
    if culprit.name != "divide" or len(culprit.inputs) != 2:
        return explanation
    if explanation.kind is not CauseKind.UNKNOWN and id_of(explanation.why) != "why.picked_by_batch":
        return explanation
    count = culprit.inputs[1]
    while count.producer is not None and count.producer.name in _KEEP_A_SCALAR:
        count = count.producer.inputs[0]
    op = count.producer
    if op is None or op.name != "sum" or not count.is_scalar or is_float(count):
        return explanation
    if experiments.array(op.inputs[0]).data.any():
        return explanation
    return explain(CauseKind.TOO_FEW, "empty_count", op)


def _mask_of(op: Op, is_count: bool) -> Value | None:
    """Find the mask that the op counted, or the one that made the op's input empty."""
    if is_count:
        return op.inputs[0]
    if op.name in traits.IGNORERS:
        return op.outputs[0]
    for each in [op, *itertools.islice(ancestor_ops(op.inputs), _NEARBY_OPS)]:
        if _has_empty(each.outputs) and not _has_empty(each.inputs):
            for value in each.inputs:
                if value.dtype == "bool" or each.name == "nonzero":
                    return value
    return None


def _has_empty(values: list[Value]) -> bool:
    return any(0 in value.shape for value in values)


def _ignored_labels(mask: Value, experiments: Experiments) -> tuple[Value, int] | None:
    """Find the labels of a loss behind the mask, if it ignores them all. Return them with their one value."""
    for op in itertools.islice(ancestor_ops([mask]), _NEARBY_OPS):
        if op.name not in _LOSSES_THAT_IGNORE or len(op.inputs) < 2:
            continue
        labels = op.inputs[1]
        whole_numbers = [number for number in leaves(op.arguments, int) if not isinstance(number, bool)]
        if whole_numbers and (experiments.array(labels).data == whole_numbers[0]).all():  # the first is `ignore_index`
            return labels, whole_numbers[0]
    return None


def _rows_behind(mask: Value, parts: list[Value], experiments: Experiments, step_inputs: StepInputs) -> Rows | None:
    """Find the samples that the mask covers. That is all of them, unless it was cut from the batch's."""
    if not parts or not all(step_inputs.has_batch_length(part) for part in parts):
        return None
    everything = list(range(parts[0].shape[0]))
    positions = everything
    for value in sorted(ancestor_values([mask]), key=lambda each: each.time):
        op = value.producer
        if len(positions) == 1:
            break
        if op is None or value in parts or not step_inputs.depends_on(value, InputKind.BATCH) or _keeps_all(op):
            continue
        if op.name not in _CUTS or positions != everything or not step_inputs.has_batch_length(op.inputs[0]):
            return None
        positions = experiments.rows_taken(op, value)
    if not positions:
        return None
    return rows_at(positions, parts[0], experiments, step_inputs)


def _keeps_all(op: Op) -> bool:
    """Return whether every sample of the op's inputs has a part in its result."""
    return op.name in _KEEP_ALL_ELEMENTS or op.name in _MAKE_MASKS or op.name.startswith(_LOGIC_PREFIXES)

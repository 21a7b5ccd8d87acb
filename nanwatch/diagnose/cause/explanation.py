"""Defines what a detector returns, and puts it into a fault."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ...core.sites import Site
from ...fault import Cause, Fault
from ...messages import say
from ...replay.graph import Op, Value
from ...report.wording import short_path


class CauseKind(str, enum.Enum):
    """The public kinds of cause. docs/reports.md says what each means."""

    BATCH = "batch"
    ROUNDING = "rounding"
    TOO_FEW = "too_few"
    FORMULA = "formula"
    WEIGHTS = "weights"
    DIVERGENCE = "divergence"
    CARRIED_STATE = "carried_state"
    INITIAL = "initial"
    OPTIMIZER = "optimizer"
    KERNEL = "kernel"
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Explanation:
    """A cause that a detector has found. Make one with `explain`, and add to it with the methods."""

    kind: CauseKind
    why: str = ""  # what the evidence shows
    advice: str = ""  # what to do, unless a trial finds something better
    op: Op | None = None
    subject: str | None = None  # the name of the batch entry, weight or state
    site: Site | None = None  # the line to point at, if there is no op
    value: Value | None = None  # with `mask`, the elements that lead to the affected samples
    mask: np.ndarray | None = None
    path: Sequence[Op] = ()  # the ops between the cause and the culprit
    symptom_of: Sequence[Value] = ()  # the values whose size may be the real cause
    lost_in: Sequence[Op] = ()  # the ops that must run in a wider type to keep the precision, the earliest first
    allows_trials: bool = True

    def at_site(self, site: Site) -> Explanation:
        """Return a copy that points at a line of the program."""
        return dataclasses.replace(self, site=site)

    def in_elements(self, value: Value, mask: np.ndarray | None) -> Explanation:
        """Return a copy that names the elements from which the affected samples can be found."""
        return dataclasses.replace(self, value=value, mask=mask)

    def through(self, path: Sequence[Op]) -> Explanation:
        """Return a copy that names the ops between the cause and the culprit."""
        return dataclasses.replace(self, path=tuple(path))

    def with_precision_lost_in(self, ops: Sequence[Op]) -> Explanation:
        """Return a copy that names the ops whose rounding errors made the failing elements."""
        return dataclasses.replace(self, lost_in=tuple(ops))

    def without_trials(self) -> Explanation:
        """Return a copy for a cause that has acted over many steps. No change to the last step can test it."""
        return dataclasses.replace(self, allows_trials=False)

    def unless_too_large(self, values: Sequence[Value]) -> Explanation:
        """Return a copy that gives way to a deeper cause, if there is one for the size of these values."""
        return dataclasses.replace(self, symptom_of=tuple(values))


def explain(
    kind: CauseKind, message_id: str, /, op: Op | None = None, subject: str | None = None, **fields: Any
) -> Explanation:
    """Make an explanation from the sentences `why.<message_id>` and `advice.<message_id>`."""
    fields["op"] = None
    if op is not None:
        fields["op"] = name_with_place(op)
    fields["subject"] = subject or say("a_tensor")
    return Explanation(kind, say(f"why.{message_id}", **fields), say(f"advice.{message_id}", **fields), op, subject)


def name_with_place(op: Op) -> str:
    """Name an op for a sentence, as in "sigmoid in head.3 (digits.py:21)"."""
    name = op.api or op.name
    if op.layer is not None and op.layer.name:
        name = say("op_in", op=name, layer=op.layer.name)
    if op.site is None:
        return name
    return say("op_on_line", op=name, file=short_path(op.site.file), line=op.site.line)


def set_cause(fault: Fault, explanation: Explanation) -> None:
    """Write the cause and its advice into a fault."""
    cause = Cause(explanation.kind.value, subject=explanation.subject, why=explanation.why)
    site = explanation.site
    op = explanation.op
    if op is not None:
        site = op.site
        cause.op = op.name
        if op.layer is not None:
            cause.layer = op.layer.name
    if site is not None:
        cause.file = site.file
        cause.line = site.line
    fault.cause = cause
    fault.advice = explanation.advice

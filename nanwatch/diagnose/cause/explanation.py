"""What the search for a cause yields."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...messages import say
from ...replay.graph import Op, Value
from ...report.wording import short_path


class CauseKind(str, enum.Enum):
    """docs/reports.md says what each means."""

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


@dataclass
class Explanation:
    """`why` says what the evidence shows, and `advice` what to do unless a trial finds something better."""

    kind: CauseKind
    why: str = ""
    advice: str = ""
    op: Op | None = None
    subject: str | None = None
    value: Value | None = None  # in the batch, and
    mask: np.ndarray | None = None  # which of its elements
    path: list[Op] = field(default_factory=list)  # the ops from `op` to the culprit, both left out


def explain(kind: CauseKind, id: str, op: Op | None = None, subject: str | None = None, **fields: Any) -> Explanation:
    """The sentences are `why.<id>` and `advice.<id>`."""
    fields.update(op=op and described(op), subject=subject or say("a_tensor"))
    return Explanation(kind, say(f"why.{id}", **fields), say(f"advice.{id}", **fields), op, subject)


def described(op: Op) -> str:
    """As in "sigmoid in head.3 (digits.py:21)"."""
    name = op.api or op.name
    place = say("op_in", op=name, layer=op.layer.name) if op.layer is not None and op.layer.name else name
    return say("op_on_line", op=place, file=short_path(op.site.file), line=op.site.line) if op.site else place

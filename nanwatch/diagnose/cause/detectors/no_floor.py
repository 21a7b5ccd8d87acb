"""Detects a loss that has no lower bound, as after a wrong sign. The weights then grow at any learning rate."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ....report.trend import Point
from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation

# These are multiples of the size of the first loss. A likelihood that rightly falls below 0 reaches neither.
_LARGE = 10.0
_FAR_BELOW = 100.0
_MIN_LARGE_LOSSES = 2
_HUGE_OUTPUT = 1e6  # times the first outputs


def detect(evidence: GrowthEvidence) -> Explanation | None:
    if not evidence.has_diverged:
        return None
    history = evidence.incident.run_history
    losses = history.losses
    if losses.size and _has_fallen_far(losses):
        return evidence.explain(CauseKind.FORMULA, "no_floor", first=float(losses[0]), last=float(losses[-1]))
    points = history.points
    if points and _rewards_huge_outputs(points):
        return evidence.explain(CauseKind.FORMULA, "no_floor", first=points[0].loss, last=points[-1].loss)
    return None


def _has_fallen_far(losses: np.ndarray) -> bool:
    unit = max(1.0, abs(losses[0]))
    large = losses[np.abs(losses) > _LARGE * unit]
    return len(large) >= _MIN_LARGE_LOSSES and (large < 0).all() and losses[-1] <= -_FAR_BELOW * unit


def _rewards_huge_outputs(points: Sequence[Point]) -> bool:
    """Return whether the loss is far below its first value while the outputs are huge. A high rate would raise it.

    Such a loss may not fall far, since Paddle's softmax kernels limit their result on the CPU and not their gradient.
    """
    first = points[0]
    huge = _HUGE_OUTPUT * max(1.0, first.output)
    losses = [point.loss for point in points if point.output > huge]
    ceiling = -_LARGE * max(1.0, abs(first.loss))
    if len(losses) < _MIN_LARGE_LOSSES or points[-1].loss >= first.loss:
        return False
    return bool(np.median(losses) < ceiling)

"""Detects NaN or Inf that came in with the batch."""

from __future__ import annotations

import contextlib

from ...experiments import NoEvidence
from ...step_inputs import InputKind
from ..evidence import DatumEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: DatumEvidence) -> Explanation | None:
    datum = evidence.datum
    is_made_as_batch = datum.producer is not None and evidence.tensor is None
    if not is_made_as_batch and evidence.step_inputs.kind_of(datum) != InputKind.BATCH:
        return None
    if is_made_as_batch or evidence.step_inputs.is_surely_batch(datum):
        explanation = explain(CauseKind.BATCH, "non_finite_batch", subject=evidence.name)
    else:
        explanation = explain(CauseKind.BATCH, "non_finite_target", subject=evidence.name)

    bad = None
    with contextlib.suppress(NoEvidence):  # the cause is sure even if its samples cannot be found
        bad = evidence.experiments.array(datum).bad()
    return explanation.in_elements(datum, bad)

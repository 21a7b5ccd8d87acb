"""Detects a kernel that is wrong on the op's device and right on the CPU."""

from __future__ import annotations

from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    if evidence.verdict != "device":
        return None
    return explain(CauseKind.KERNEL, "device_kernel", evidence.op, device=evidence.op.device)

"""Detects a tensor that was seen being built, set or loaded, and names that line."""

from __future__ import annotations

from ....report.wording import short_path, short_site
from ..evidence import InitialValueEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: InitialValueEvidence) -> Explanation | None:
    origin = evidence.incident.registry.provenance.of(evidence.tensor)
    if origin is None or origin.site is None:
        return None
    site = short_site(origin.site)
    if origin.file:
        file = short_path(origin.file)
        explanation = explain(CauseKind.INITIAL, "loaded_from", subject=evidence.name, site=site, file=file)
    else:
        explanation = explain(CauseKind.INITIAL, origin.way.value, subject=evidence.name, site=site, file=origin.file)
    return explanation.at_site(origin.site)

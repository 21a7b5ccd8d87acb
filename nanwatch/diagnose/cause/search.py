"""Gathers the evidence for a cause in stages, and asks the detectors about each."""

from __future__ import annotations

import contextlib

import numpy as np

from ..experiments import NoEvidence
from .element_walk import ElementWalk
from .evidence import Evidence, GrowthEvidence, OpEvidence, SizeEvidence
from .explanation import CauseKind, Explanation
from .failing_input import FailingInput, FailureMode
from .order import DETECTORS


def ask_detectors(evidence: Evidence) -> Explanation | None:
    """Ask the detectors for this sort of evidence in their order. Any of them may raise NoEvidence."""
    explanation = None
    for detector in DETECTORS:
        if not isinstance(evidence, detector.evidence_type):
            continue
        if explanation is None and not detector.overrides:
            explanation = detector.detect(evidence)
        elif explanation is not None and detector.overrides:
            better = detector.detect(evidence)
            if better is not None:
                explanation = better
    return explanation


def explain_op(evidence: OpEvidence) -> tuple[Explanation, FailingInput | None]:
    """Find why an op failed, and at which input. Where the evidence ends, keep what has been found so far."""
    explanation = None
    with np.errstate(all="ignore"):
        with contextlib.suppress(NoEvidence):
            explanation = ask_detectors(evidence)
            if explanation is None:
                explanation = _explain_values(evidence)
            if explanation is not None and explanation.symptom_of:
                explanation = _look_behind(explanation, evidence)
        if explanation is not None and explanation.kind in (CauseKind.DIVERGENCE, CauseKind.ROUNDING):
            explanation = explain_growth(GrowthEvidence(evidence.incident, explanation, evidence))
        failing = evidence.failing
    if explanation is None:
        explanation = Explanation(CauseKind.UNKNOWN)
    return explanation, failing


def explain_growth(evidence: GrowthEvidence) -> Explanation:
    """Find what has driven training to a symptom. The learning rate is blamed only if nothing else has."""
    if not evidence.incident.run_history.updates:
        return evidence.symptom
    return ask_detectors(evidence) or evidence.symptom


def _explain_values(evidence: OpEvidence) -> Explanation | None:
    """Find where the op's values came from, when the op itself shows no cause."""
    failing = evidence.failing
    if failing is None:
        # The failing input is not known. For an overflow, the history of the run may still tell the cause.
        if evidence.fails_on_cpu and evidence.verdict == "precision":
            return ask_detectors(SizeEvidence.about(evidence, evidence.values_given()))
        return None
    if failing.has_nan:
        return None
    if failing.is_overflow:
        return ask_detectors(SizeEvidence.about(evidence, evidence.values_given()))
    walk = ElementWalk(evidence, failing)
    if failing.mode is FailureMode.EDGE:
        return ask_detectors(walk.from_edge())
    return ask_detectors(walk.from_outside())


def _look_behind(symptom: Explanation, evidence: OpEvidence) -> Explanation:
    """Replace an explanation if it is only a symptom of values that are too large."""
    deeper = ask_detectors(SizeEvidence.about(evidence, symptom.symptom_of, symptom))
    if deeper is None:
        return symptom
    if symptom.kind is CauseKind.ROUNDING and symptom.op is not None:
        return deeper.through([symptom.op, *symptom.path])
    return deeper

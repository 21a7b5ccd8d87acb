"""Keeps what one pass finds: the peaks, the ops that go wrong, and what becomes of their values."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..core.sites import Site
from . import masks
from .data import GIVEN, INVALID, MASK
from .rounding import Reading

# Ops that do not use a value as a number, so they do not swallow it.
_INSPECTORS = frozenset({"shape", "shape64", "numel", "full_like", "empty_like", "isnan", "isinf", "isfinite"})
_LOGARITHMS = frozenset({"log", "log2", "log10"})  # programs make masks as log(0)


class Place(NamedTuple):
    """Says where an op runs."""

    op: str
    layer: str | None
    site: Site | None
    phase: str

    def in_backward(self) -> Place:
        return self._replace(phase="backward")


class Finding:
    """Describes an op that goes wrong. Its `suspects` are the ops that might prevent it in float32, best first."""

    def __init__(self, place: Place, kind: str, peak: float, suspects: Sequence[Place]) -> None:
        self.place = place
        self.kind = kind
        self.peak = peak
        self.suspects = list(suspects)
        self.swallower: str | None = None
        self.reaches_output = False


class Taint(NamedTuple):
    """Says where a tensor's non-finite values came from. The origin of a mask is not reported while it stays a mask."""

    origin: Finding | None
    is_mask: bool = False


def peak_of(reading: Reading) -> float:
    """Return the peak to report for a non-finite result."""
    if reading.has_nan:
        return math.nan
    return math.inf


class Ledger:
    """Collects the findings and peaks of one pass."""

    def __init__(self) -> None:
        self.findings: dict[Place, Finding] = {}  # in order
        self.peaks: dict[tuple[str | None, str, bool], float] = {}  # by layer, phase, and whether in half precision
        self.remarks: dict[str, None] = {}  # an ordered set of sentences

    def note_peak(self, place: Place, is_half: bool, peak: float) -> None:
        key = (place.layer, place.phase, is_half)
        self.peaks[key] = max(peak, self.peaks.get(key, 0.0))

    def remark(self, sentence: str) -> None:
        self.remarks[sentence] = None

    def report(self, finding: Finding) -> Finding:
        """Add a finding, and return the one that stands for its place."""
        known = self.findings.setdefault(finding.place, finding)
        if known.kind == finding.kind and finding.peak > known.peak:
            known.peak = finding.peak
        return known

    def taint_of_given(self, place: Place, reading: Reading) -> Taint | None:
        """Judge a tensor that no op of this pass has made, when the op at `place` first reads it."""
        if reading.is_finite:
            return None
        if place.phase == "backward":  # a gradient, which was judged where it was made
            return Taint(None)
        finding = Finding(place, GIVEN, peak_of(reading), [])
        if reading.has_nan:
            return Taint(self.report(finding))
        return Taint(finding, is_mask=True)

    def follow(
        self, suspects: Sequence[Place], taints: Sequence[Taint], result: Reading | None, writes_inf: bool
    ) -> Taint | None:
        """Judge an op by its inputs and its result, and return the taint of that result.

        Args:
            suspects: The op, and then those that made its inputs.
            result: None if the op has no floating-point result.
            writes_inf: Whether the program gave the op an infinite number.
        """
        place = suspects[0]
        if place.op in _INSPECTORS:
            taints = []
        harmful = [taint for taint in taints if not taint.is_mask]
        if harmful:
            return self._follow_harm(place, harmful, result)
        if result is None:
            return None
        if taints:
            return self._follow_mask(suspects, taints, result)
        if result.is_finite:
            return None
        if writes_inf and not result.has_nan:
            return Taint(None, is_mask=True)
        finding = Finding(place, INVALID, peak_of(result), suspects)
        if place.op in _LOGARITHMS and not result.has_nan:
            return Taint(finding, is_mask=True)
        return Taint(self.report(finding))

    def _follow_harm(self, place: Place, taints: Sequence[Taint], result: Reading | None) -> Taint | None:
        origins = [taint.origin for taint in taints if taint.origin is not None]
        if result is not None and not result.is_finite:
            for origin in origins[1:]:  # only the first is followed, so the fate of the others is unknown
                if origin is not origins[0]:
                    origin.reaches_output = True
            return taints[0]
        for origin in origins:
            origin.swallower = place.op
        return None

    def _follow_mask(self, suspects: Sequence[Place], taints: Sequence[Taint], result: Reading) -> Taint | None:
        place = suspects[0]
        origins = [taint.origin for taint in taints if taint.origin is not None]
        if result.is_finite and place.op in masks.ABSORBERS:
            return None
        if place.op in masks.CARRIERS and result.has_inf and not result.has_nan:
            return Taint(next(iter(origins), None), is_mask=True)
        is_use_as_mask = place.op in masks.CARRIERS or place.op in masks.ABSORBERS
        if origins and not (is_use_as_mask and result.has_nan):  # it was no mask after all
            return self._follow_harm(place, [Taint(self.report(origin)) for origin in origins], result)
        if result.is_finite:
            return None
        return self.report_mask(suspects, taints, peak_of(result))

    def report_mask(self, suspects: Sequence[Place], taints: Sequence[Taint], peak: float) -> Taint:
        """Report an op that goes wrong on a mask."""
        makers: list[Place] = []
        for taint in taints:
            if taint.origin is not None:
                makers += taint.origin.suspects
        return Taint(self.report(Finding(suspects[0], MASK, peak, [*makers, *suspects])))

    def note_output(self, taint: Taint, may_hold_mask: bool) -> None:
        """Note that non-finite values have reached an output or the loss."""
        if taint.origin is None or (taint.is_mask and may_hold_mask):
            return
        self.report(taint.origin).reaches_output = True

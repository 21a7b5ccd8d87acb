"""Chooses the passes of an audit, and turns what they find into its result."""

from __future__ import annotations

import math
from typing import Any

from ..options import suggestion
from . import drift
from .data import LARGEST, LEVELS, LayerRange, Overflow
from .ledger import Finding, Ledger
from .result import Audit
from .rounding import LIMITS
from .rules import Setting
from .search import Fix, Search
from .step import Outcome, Runner

_MAX_SCALE_TRIALS = 4
_MAX_SCALE_EXPONENT = 126  # a loss scale is a float32

_NO_OPS = "the model ran no op on a float32 tensor that has elements, so there is nothing to audit"
_NO_HALF_OPS = "No op of this model runs in half precision at this level."
SCALE_WITH_FIX = "The loss scale is for the model with the fix."


def analyse(runner: Runner, dtype: str, level: str) -> Audit:
    """Audit the runner's step."""
    _require_choice("dtype", dtype, tuple(LARGEST))
    _require_choice("level", level, LEVELS)
    reference = runner.reference
    if not reference.ledger.peaks:
        raise ValueError(_NO_OPS)
    if dtype != "float32":
        return _analyse_half(runner, Setting(dtype, level), reference)

    ledger = reference.ledger
    return Audit(
        dtype,
        level,
        overflows=[_overflow(finding, ledger, ledger) for finding in ledger.findings.values()],
        layers=_layer_ranges(ledger, dtype),
        error=drift.relative_error(reference.outputs, reference.outputs),
        notes=list(ledger.remarks),
    )


def _require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}{suggestion(str(value), choices)}")


def _analyse_half(runner: Runner, setting: Setting, reference: Outcome) -> Audit:
    survey = runner.run(setting)
    search = Search(runner, setting, survey, reference.ledger.findings)
    problems = search.problems_in(survey)

    faithful = survey  # the pass in which an overflow becomes Inf
    layer_fix = None
    op_fix = None
    if problems:
        faithful = runner.run(setting._replace(makes_inf=True))
        layer_fix = search.for_layers()
        op_fix = search.for_ops()
    fix = layer_fix or op_fix

    notes = [*survey.ledger.remarks, *faithful.ledger.remarks, *runner.failed_fixes]
    notes += drift.other_changes(reference.outputs, faithful.outputs)
    if not any(is_half for _, _, is_half in survey.ledger.peaks):
        notes.append(_NO_HALF_OPS)

    loss_scale = None
    if all(finding.place.phase == "backward" for finding in problems):
        loss_scale = _max_loss_scale(runner, Fix(setting, survey))
    elif fix is not None:
        loss_scale = _max_loss_scale(runner, fix)
        if loss_scale is not None:
            notes.append(SCALE_WITH_FIX)

    findings = {**survey.ledger.findings}
    for place, finding in reference.ledger.findings.items():  # rounding may hide one by chance
        findings.setdefault(place, finding)
    in_order = sorted(findings.values(), key=lambda finding: finding.place.phase == "backward")
    return Audit(
        setting.dtype,
        setting.level,
        overflows=[_overflow(finding, faithful.ledger, reference.ledger) for finding in in_order],
        layers=_layer_ranges(survey.ledger, setting.dtype),
        keep_float32=list(_setting_of(layer_fix).kept),
        custom_black_list=list(_setting_of(op_fix).black_list),
        max_loss_scale=loss_scale,
        error=drift.relative_error(reference.outputs, faithful.outputs),
        fixed_error=_error_with(fix, reference),
        notes=list(dict.fromkeys(notes)),
    )


def _setting_of(fix: Fix | None) -> Setting:
    if fix is None:
        return Setting()
    return fix.setting


def _error_with(fix: Fix | None, reference: Outcome) -> float | None:
    if fix is None:
        return None
    return drift.relative_error(reference.outputs, fix.outcome.outputs)


def _overflow(finding: Finding, faithful: Ledger, reference: Ledger) -> Overflow:
    place = finding.place
    swallower = None
    followed = faithful.findings.get(place)
    if followed is not None and not followed.reaches_output:
        swallower = followed.swallower
    file = None
    line = None
    source = None
    if place.site is not None:
        file = place.site.file
        line = place.site.line
        source = place.site.source
    in_float32 = place in reference.findings
    return Overflow(
        place.op, place.layer, file, line, place.phase, finding.peak, finding.kind, source, swallower, in_float32
    )


def _layer_ranges(ledger: Ledger, dtype: str) -> list[LayerRange]:
    ranges = []
    for layer in dict.fromkeys(layer for layer, phase, _ in ledger.peaks if phase == "forward"):
        is_half = (layer, "forward", True) in ledger.peaks
        layer_dtype = "float32"
        if is_half:
            layer_dtype = dtype
        peak = ledger.peaks[layer, "forward", is_half]
        gradient_peak = ledger.peaks.get((layer, "backward", is_half), 0.0)
        ranges.append(LayerRange(layer, layer_dtype, peak, gradient_peak))
    return ranges


def _max_loss_scale(runner: Runner, start: Fix) -> float | None:
    """Find the largest power of two at which no gradient overflows, or None if that is unknown.

    Small gradients vanish at a scale of 1, so each estimate is tried, until a pass agrees with its own scale.
    """
    exponent = 0
    outcome = start.outcome
    for _ in range(_MAX_SCALE_TRIALS):
        room = _room_in_backward(outcome, start.setting.dtype)
        if room is None:
            return None
        estimate = min(exponent + room, _MAX_SCALE_EXPONENT)
        if estimate == exponent:
            return 2.0**exponent
        exponent = estimate
        outcome = runner.run(start.setting._replace(loss_scale=2.0**exponent))
    return None


def _room_in_backward(outcome: Outcome, dtype: str) -> int | None:
    """Return how often the gradients of a pass can be doubled. None means that they are missing or not finite."""
    for place, finding in outcome.ledger.findings.items():
        if place.phase == "backward" and not math.isfinite(finding.peak):
            return None
        if finding.reaches_output:
            return None
    rooms = []
    for (_, phase, is_half), peak in outcome.ledger.peaks.items():
        if phase == "backward" and peak > 0:
            limit = LARGEST["float32"]
            if is_half:
                limit = LIMITS[dtype]
            rooms.append(math.ceil(math.log2(limit / peak)) - 1)
    return min(rooms, default=None)

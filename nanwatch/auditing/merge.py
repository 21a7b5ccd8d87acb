"""Merges the audits of several batches of one model."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

from .data import LayerRange, Overflow
from .result import Audit

_JOINED_FIX = "The fix joins those of several batches. Each part was checked on its own batch."


def merged(audits: Sequence[Audit]) -> Audit:
    """Return the worst of each figure, and a fix that covers every batch."""
    unsafe = [audit for audit in audits if any(not each.in_float32 for each in audit.overflows)]
    layer_fixes = [audit.keep_float32 for audit in unsafe]
    op_fixes = [audit.custom_black_list for audit in unsafe]
    keep_float32 = _joined(layer_fixes)
    custom_black_list = _joined(op_fixes)

    notes = [note for audit in audits for note in audit.notes]
    fixed_error = None
    is_one_fix = all(fix == keep_float32 for fix in layer_fixes) and all(fix == custom_black_list for fix in op_fixes)
    if is_one_fix:
        fixed_error = max(_known(audit.fixed_error for audit in unsafe), default=None)
    elif keep_float32 or custom_black_list:
        notes.append(_JOINED_FIX)

    loss_scale = None
    if all(audit.is_safe or audit.max_loss_scale is not None for audit in audits):
        loss_scale = min(_known(audit.max_loss_scale for audit in audits), default=None)

    return Audit(
        audits[0].dtype,
        audits[0].level,
        overflows=_overflows_of(audits),
        layers=_layers_of(audits),
        keep_float32=keep_float32,
        custom_black_list=custom_black_list,
        max_loss_scale=loss_scale,
        error=max(_known(audit.error for audit in audits), default=None),
        fixed_error=fixed_error,
        batches=sum(audit.batches for audit in audits),
        notes=list(dict.fromkeys(notes)),
    )


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]


def _joined(fixes: Sequence[list[str]]) -> list[str]:
    """Return the names in all the fixes, or none if one batch has no fix."""
    if not all(fixes):
        return []
    return list(dict.fromkeys(name for fix in fixes for name in fix))


def _overflows_of(audits: Sequence[Audit]) -> list[Overflow]:
    worst: dict[tuple, Overflow] = {}
    for audit in audits:
        for each in audit.overflows:
            key = (each.op, each.layer, each.file, each.line, each.phase, each.kind)
            if key not in worst or each.peak > worst[key].peak:
                worst[key] = each
    return sorted(worst.values(), key=lambda each: each.phase == "backward")


def _layers_of(audits: Sequence[Audit]) -> list[LayerRange]:
    worst: dict[str | None, LayerRange] = {}
    for audit in audits:
        for each in audit.layers:
            known = worst.get(each.layer, each)
            tighter = min(known, each, key=lambda candidate: candidate.headroom)
            gradient_peak = max(known.gradient_peak, each.gradient_peak)
            worst[each.layer] = dataclasses.replace(tighter, gradient_peak=gradient_peak)
    return list(worst.values())

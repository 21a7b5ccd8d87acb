"""Reads a sealed step's scans: writes the journal, and keeps of the non-finite values those that are harm."""

from __future__ import annotations

import math
import weakref
from typing import Any, Sequence

from ..capture.inventory import LayerInfo
from ..capture.record import ScanGroup, TensorRole, Trigger
from ..diagnose.incident import Harm
from ..diagnose.weight_writes import WriteKind
from ..framework import optimizers
from ..report.notices import suppress_internal_errors
from ..scan.readings import Readings
from .checks.check import Check
from .harm import find_harm
from .loss_scale import Overflows
from .model import WatchedModel

_KEPT = (TensorRole.STATE, TensorRole.WEIGHT, TensorRole.OPTIMIZER)  # from step to step

_overflows: weakref.WeakKeyDictionary[Any, Overflows] = weakref.WeakKeyDictionary()


def harm_in(case: Check, updates: int) -> list[Harm]:
    """Waits for the device. `updates` counts the optimizers' steps so far."""
    groups, readings = case.record.scans.groups, case.record.scans.read()
    scale = None if case.scaler is None else _scalar(TensorRole.MEASURED, groups, readings)
    if case.trigger is Trigger.BACKWARD:
        with suppress_internal_errors("journal"):
            _write_rows(case, groups, readings, scale)
    is_clean = True
    for group, read in zip(groups, readings):
        is_clean = is_clean and not read.bad
        if group.role in _KEPT and case.trigger is not Trigger.SAVE:
            case.model_of(group.inventory).allowances.forget_mended(group, read)
    if _shows_first_weights(case):
        _note_first_peaks(case.models[0], groups, readings)
    if case.sent:
        case.evidence = [harm for scans in case.sent for harm in find_harm(scans.groups, scans.read())]
    found, harms = [] if is_clean else find_harm(groups, readings), []
    for harm in found:
        if harm.role is TensorRole.SENT_BACK:
            case.evidence.append(harm)
        elif not _is_allowed(harm, case):
            harms.append(harm)
    if scale is not None:
        harms = _without_mere_overflow(harms, case, scale, updates)
    if case.output_is_inner and any(harm.role is TensorRole.OUTPUT for harm in harms) and case.output_is_inner():
        harms = [harm for harm in harms if harm.role is not TensorRole.OUTPUT]
    if case.change is not None and case.change.kind is WriteKind.UPDATED:
        harms = _without_foreseen(harms, case.models[0])
    return harms


def _shows_first_weights(case: Check) -> bool:
    """Whether the case has scanned the weights as they were built or loaded."""
    if case.trigger is not Trigger.WEIGHTS or case.change is None:
        return False
    return case.change.kind is WriteKind.LOADED or not case.models[0].first_peaks


def _note_first_peaks(model: WatchedModel, groups: Sequence[ScanGroup], readings: Sequence[Readings]) -> None:
    peaks: dict[LayerInfo, float] = {}
    model.first_peaks = peaks
    for group, read in zip(groups, readings):
        for slot, peak in zip(group.slots, read.peaks) if group.role is TensorRole.WEIGHT else ():
            if slot is not None:
                peaks[slot.layer] = max(peak, peaks.get(slot.layer, 0.0))


def _scalar(role: TensorRole, groups: Sequence[ScanGroup], readings: Sequence[Readings]) -> float:
    for group, read in zip(groups, readings):
        if group.role is role:
            return read.as_number(0)
    return math.nan


def _write_rows(case: Check, groups: Sequence[ScanGroup], readings: Sequence[Readings], scale: float | None) -> None:
    for model in case.models:
        has_taken_part = False
        for entry in case.spent:
            if entry.snapshots and entry.has_called(model.inventory):
                has_taken_part = True
                if entry.readings is not None:
                    model.history.add_outputs(entry.readings, is_alone=len(entry.snapshots) == 1)
        for group, read in zip(groups, readings):
            if group.role is TensorRole.GRADIENT and group.inventory is model.inventory:
                has_taken_part = True
                model.history.add_gradients(group.slots, read, scale)
        if has_taken_part:
            model.history.end_row(case.step_of(model), _scalar(TensorRole.LOSS, groups, readings), scale)


def _is_allowed(harm: Harm, case: Check) -> bool:
    if harm.role is TensorRole.LOSS:
        return any(each.allowances.is_ruined for each in case.models) or all(each.is_detached for each in case.models)
    model = case.model_of(harm.inventory)
    allowances = model.allowances
    if case.trigger is Trigger.SAVE:
        return allowances.covers_saved(harm)
    if model.is_detached:
        return True
    if harm.role is TensorRole.GRADIENT:
        return allowances.is_ruined or (case.trigger is Trigger.UPDATE and allowances.expects_bad_update)
    if harm.role is TensorRole.OUTPUT:
        return bool(allowances.reported) or allowances.covers_output(harm.name, harm.counts)
    if case.is_last_look and harm.name in allowances.stopped_for:
        return True
    is_start = case.change is not None and case.change.kind is not WriteKind.UPDATED
    if allowances.covers_state(harm, is_start):
        return True
    if allowances.is_ruined:
        allowances.reported[harm.name] = harm
    return allowances.is_ruined


def _without_mere_overflow(harms: list[Harm], case: Check, scale: float, updates: int) -> list[Harm]:
    """Non-finite gradients under a finite loss are the scaler's business, until it is clear that no scale helps."""
    if any(harm.role is not TensorRole.GRADIENT for harm in harms):
        return harms
    overflows = _overflows.setdefault(case.scaler, Overflows())
    if not harms:
        overflows.healthy(scale)
        return []
    collapse = overflows.overflowed(scale, updates, optimizers.overflows_per_decrease(case.scaler))
    if collapse is None:
        case.has_overflow = True
        return []
    case.notes.append(collapse)
    return harms


def _without_foreseen(harms: list[Harm], model: WatchedModel) -> list[Harm]:
    """Under "warn", the update after a reported fault goes wrong too. That is no news."""
    if not model.allowances.expects_bad_update:
        return harms
    model.allowances.reported.update({harm.name: harm for harm in harms})
    return []

"""Turns a step's scan results into a row of the journal, and follows the run for a blow-up or a coming overflow."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..capture.inventory import Inventory, LayerInfo, TensorSlot
from ..capture.layer_readings import LayerReadings
from ..core.arrays import F32
from ..core.sites import Site
from ..fault import Fault
from ..messages import say
from ..report import overflow_forecast
from ..report.notices import suppress_internal_errors, warn
from ..report.scalar_log import ScalarLog
from ..scan.readings import WIDTHS, Readings
from ..storage import folder
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED, Journal, RunInfo
from .recovery.blow_ups import BlowUp, BlowUps
from .recovery.checkpoints import Checkpoints, NameFor

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGE_BY_KIND = tuple(overflow_forecast.WORTH_A_LOOK.tolist())
_LARGE_LOSS = _LARGE_BY_KIND[F32]
_FLAGS_BY_KIND = (*(MEASURED | kind << KIND_SHIFT for kind in range(len(WIDTHS))), 0)  # the last is NOT_MEASURED
_MAX_RISING_CELLS = 4


class _Row(NamedTuple):
    step: int
    loss: float
    rate: float
    peaks: list[float]
    has_bad_gradients: bool

    @property
    def is_poisoned(self) -> bool:
        """Whether it went on after harm. A loss of NaN alone may mean that there is none, as in a pipeline."""
        return math.isinf(self.loss) or (math.isnan(self.loss) and self.has_bad_gradients)


class History:
    """One model's journal, and the row that is being built for it.

    A row has one cell for each layer's output, and then one for the gradients of each layer's parameters.
    """

    def __init__(self, inventory: Inventory, model: str, environment: dict[str, str], writer: Any) -> None:
        self.journal = Journal(_describe_run(list(inventory.columns), model, environment))
        self.blow_ups = BlowUps(self.journal.meta.layers)
        self._checkpoints = Checkpoints()
        self._has_new_checkpoint = False  # the program may yet rename it
        self._last_row: _Row | None = None
        self._scalar_log = ScalarLog(writer)
        self._inventory = inventory
        self._layer_count = len(inventory.columns)
        self._rate = math.nan
        self._site: Site | None = None
        self._row_has_large_peak = False  # large for its type
        self._row_has_bad_gradients = False
        self._has_warned = False
        self._has_scaler = False

    def note_site(self, site: Site | None) -> None:
        """Note the line that calls the model. After SIGKILL, that is all that can be known of the stack."""
        if site is not None and site != self._site:
            self._site = site
            with suppress_internal_errors("journal"):
                self.journal.update_note(site=f"{site} (its last call of the model)")

    def note_checkpoint(self, file: str, name_for: NameFor, tick: int) -> None:
        """Note a clean save to `file`."""
        self._checkpoints.add(file, name_for, tick)
        self._has_new_checkpoint = True
        self.write_note()

    def note_replaced_checkpoint(self, file: str, copy: str | None) -> None:
        """Note that a poisoned save replaces a file."""
        self._checkpoints.replace(file, copy)
        self.write_note()

    def last_checkpoint(self) -> str | None:
        """Return the newest clean checkpoint, for a fault. If the run is blowing up, return one from before that."""
        return self._checkpoint_before(self.blow_ups.blow_up_at_end())

    def _checkpoint_before(self, blow_up: BlowUp | None) -> str | None:
        if blow_up is None:
            return self._checkpoints.newest()
        return self._checkpoints.newest_up_to(blow_up.good_tick)

    def write_note(self) -> None:
        """Give the journal the last checkpoint and the onset, for the post-mortem."""
        self._write_note(self.blow_ups.present)

    def write_last_note(self) -> None:
        """Do as `write_note` at the end of a run, when there is no more time to see whether a growth lasts."""
        self._write_note(self.blow_ups.blow_up_at_end())

    def _write_note(self, blow_up: BlowUp | None) -> None:
        onset = None
        if blow_up is not None:
            onset = blow_up.onset
        self.journal.update_note(last_checkpoint=self._checkpoint_before(blow_up), onset=onset)

    def note_learning_rate(self, rate: float | None) -> None:
        self._rate = math.nan
        if rate is not None:
            self._rate = rate

    def note_scaler(self) -> None:
        """Note that the loss is scaled although backward did not show it, as on a pipeline's earlier stages."""
        self._has_scaler = True

    def note_total(self, name: str, count: int, step: int) -> None:
        """Log how many skips or rollbacks there have been."""
        self._scalar_log.add(name, count, step)

    def add_outputs(self, outputs: LayerReadings, is_alone: bool) -> None:
        """Add a call's layer outputs to the row. Unless this model was alone in the call, some are other models'."""
        if is_alone:
            self._fill_cells([layer.column for layer in outputs.layers], outputs.readings, 1.0)
            return
        for index, layer in enumerate(outputs.layers):
            if layer.inventory is self._inventory:
                self._fill_cells([layer.column], outputs.readings.part(index, index + 1), 1.0)

    def add_gradients(self, slots: Sequence[TensorSlot | None], readings: Readings, scale: float | None) -> None:
        cells = [self._layer_count + slot.layer.column for slot in slots if slot is not None]
        self._fill_cells(cells, readings, scale or 1.0)
        if readings.bad:
            self._row_has_bad_gradients = True

    def _fill_cells(self, cells: Sequence[int], readings: Readings, scale: float) -> None:
        """Raise each cell to the peak of its tensor, divided by the loss scale."""
        peaks = self.journal.peaks
        flags = self.journal.flags
        for cell, peak, kind in zip(cells, readings.peaks, readings.kinds):
            size = peak / scale
            if size > peaks[cell]:
                peaks[cell] = min(size, _FLOAT32_MAX)
            flags[cell] |= _FLAGS_BY_KIND[kind]
            if size > _LARGE_BY_KIND[kind]:
                self._row_has_large_peak = True
        for index, counts in readings.bad.items():
            if counts.nan:
                flags[cells[index]] |= HAS_NAN
            else:
                flags[cells[index]] |= HAS_INF

    def end_row(self, step: int, loss: float, scale: float | None) -> None:
        is_large = self._row_has_large_peak or abs(loss) > _LARGE_LOSS
        self._row_has_large_peak = False
        self._last_row = _Row(step, loss, self._rate, list(self.journal.peaks), self._row_has_bad_gradients)
        self._row_has_bad_gradients = False
        self.journal.append(step, loss, self._rate, scale or math.nan)
        if self._scalar_log.writer is not None:
            self._log_scalars(step, scale)
        if is_large and not self._has_warned:
            # A GradScaler pushes the gradients towards overflow on purpose.
            self._warn_of_coming_overflow(with_gradients=not (scale or self._has_scaler))

    def _log_scalars(self, step: int, scale: float | None) -> None:
        (row,) = self.journal.rows(last=1)
        self._scalar_log.add("loss_scale", scale, step)
        halves = {"largest_output": slice(self._layer_count), "largest_gradient": slice(self._layer_count, None)}
        for name, cells in halves.items():
            if row["flags"][cells].any():
                self._scalar_log.add(name, float(row["peaks"][cells].max()), step)

    def _warn_of_coming_overflow(self, with_gradients: bool) -> None:
        cells = self._rising_cells(with_gradients)
        if not cells:
            return
        message = overflow_forecast.coming_overflow(self.journal.rows(), self.journal.meta.layers, cells)
        if message:
            self._has_warned = True
            warn(message)

    def _rising_cells(self, with_gradients: bool) -> list[int]:
        """List the largest cells that are large and have risen in this step. The loss counts as one past the last."""
        rows = self.journal.rows(last=2)
        if len(rows) < 2:
            return []
        before, now = rows
        peaks = now["peaks"]
        is_large = peaks > overflow_forecast.WORTH_A_LOOK[now["flags"] >> KIND_SHIFT]
        is_rising = is_large & (peaks > before["peaks"])
        if not with_gradients:
            is_rising = is_rising[: self._layer_count]
        largest_first = sorted(np.flatnonzero(is_rising).tolist(), key=lambda cell: -peaks[cell])
        cells = largest_first[:_MAX_RISING_CELLS]
        if abs(now["loss"]) > max(abs(before["loss"]), _LARGE_LOSS):
            cells.append(len(peaks))
        return cells

    def accept_row(self, tick: int) -> BlowUp | None:
        """Note that the last row's step had no fault. Return the blow-up that it shows, if that is new."""
        row = self._last_row
        self._last_row = None
        if row is None or row.is_poisoned:
            return None
        earlier = self.blow_ups.present
        is_new = self.blow_ups.add_step(tick, row.step, row.loss, row.rate, row.peaks)
        if self.blow_ups.present is not earlier or self._has_new_checkpoint:
            self._has_new_checkpoint = False
            self.write_note()
        if is_new:
            return self.blow_ups.present
        return None

    def warn_of(self, blow_up: BlowUp) -> None:
        """Warn of a finite blow-up, unless there has been a warning of growth."""
        if not self._has_warned:
            self._has_warned = True
            warn(say("warning.blow_up", beginning=blow_up.lines[0], growth=list(blow_up.lines[1:2])))

    def add_lead_up(self, fault: Fault, tick: int) -> BlowUp | None:
        """Give a fault the blow-up that has led up to it, and its last checkpoint. `tick` is that of its step."""
        self.blow_ups.describe_lead_up(fault, tick, self._rate)
        self.write_note()
        fault.last_checkpoint = self.last_checkpoint()
        return self.blow_ups.present

    def after_rollback(self, tick: int) -> None:
        """Go on from the state before the step with this tick."""
        if self.blow_ups.present is not None:
            self._checkpoints.forget_after(self.blow_ups.present.good_tick)
        self._rate = math.nan
        self.blow_ups.after_rollback(tick)
        self.write_note()

    def last_gradient(self, layer: LayerInfo | None) -> float | None:
        """Return the largest gradient of the last step, in that layer or else in the whole model."""
        rows = self.journal.rows(last=1)
        if len(rows) == 0:
            return None
        gradients = rows["peaks"][-1, self._layer_count :]
        if layer is None:
            return float(gradients.max())
        return float(gradients[layer.column])


def _describe_run(layers: list[str], model: str, environment: dict[str, str]) -> RunInfo:
    script = ""
    if sys.argv:
        script = sys.argv[0]
    return RunInfo(
        layers=layers,
        model=model,
        rank=folder.rank(),
        world_size=folder.world_size(),
        pid=os.getpid(),
        host=socket.gethostname(),
        started=time.time(),
        script=script,
        environment=environment,
    )

"""Turns a step's scan results into a row of the journal, and warns when growth is about to overflow."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from typing import Sequence

import numpy as np

from ..errors import warn
from ..report import folder, growth
from ..report.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED, Journal, Meta
from ..scan.readings import F16, F32, WIDTHS, Readings
from ..sites import Site

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGE_PEAK, _LARGE_LOSS = growth.WORTH_A_LOOK[[F16, F32]].tolist()
_FLAGS_BY_KIND = (*(MEASURED | kind << KIND_SHIFT for kind in range(len(WIDTHS))), 0)  # the last is NOT_MEASURED


class Logbook:
    def __init__(self, layers: list[str], model: str, environment: dict[str, str]) -> None:
        script = sys.argv[0] if sys.argv else ""
        meta = Meta(layers, model, folder.rank(), folder.world_size(), os.getpid(), socket.gethostname(), time.time())
        meta.script, meta.environment = script, environment
        self.journal = Journal(meta)
        self.columns = {name: column for column, name in enumerate(layers)}
        self.learning_rate = float("nan")
        self._peaks, self._previous = [0.0] * (2 * len(layers)), [0.0] * (2 * len(layers))
        self._flags = bytearray(2 * len(layers))
        self._previous_loss = 0.0
        self._warned = False
        self._site: Site | None = None

    def note_site(self, site: Site | None) -> None:
        """The line that calls the model is all that can be known of the stack after SIGKILL."""
        if site is not None and site != self._site:
            self._site, self.journal.note.site = site, f"{site} (its last call of the model)"
            self.journal.save_note()

    def note_checkpoint(self, path: str | None) -> None:
        self.journal.note.last_checkpoint = path
        self.journal.save_note()

    def column_of(self, name: str) -> int:
        """A layer added after the watch began shares the column of its nearest older parent."""
        while name not in self.columns:
            name = name.rpartition(".")[0]
        return self.columns[name]

    def enter(self, cells: Sequence[int], first_slot: int, readings: Readings) -> None:
        """Fold a run of slots into the row being built."""
        row, flags, end = self._peaks, self._flags, first_slot + len(cells)
        for cell, peak, kind in zip(cells, readings.peaks[first_slot:end], readings.kinds[first_slot:end]):
            if peak > row[cell]:
                row[cell] = peak
            flags[cell] |= _FLAGS_BY_KIND[kind]
        for slot, counts in readings.bad.items():
            if first_slot <= slot < end:
                flags[cells[slot - first_slot]] |= HAS_NAN if counts[0] else HAS_INF

    def end_row(self, step: int, loss: float, scale: float | None) -> None:
        peaks, layers = self._peaks, len(self.columns)
        if scale:
            peaks[layers:] = [peak / scale for peak in peaks[layers:]]
        highest = max(peaks)
        stored = peaks if highest <= _FLOAT32_MAX else [min(peak, _FLOAT32_MAX) for peak in peaks]
        self.journal.append(step, loss, self.learning_rate, scale or math.nan, stored, self._flags)
        if not self._warned and (highest > _LARGE_PEAK or abs(loss) > _LARGE_LOSS):
            self._look_ahead(loss, layers if scale else 2 * layers)
        self._previous, self._previous_loss = peaks, abs(loss)
        self._peaks, self._flags = [0.0] * (2 * layers), bytearray(2 * layers)

    def _look_ahead(self, loss: float, watched_cells: int) -> None:
        """Scaled gradients are left out: a GradScaler pushes them towards overflow on purpose."""
        peaks, kinds = np.array(self._peaks), np.frombuffer(self._flags, np.uint8) >> KIND_SHIFT
        rising = (peaks > growth.WORTH_A_LOOK[kinds]) & (peaks > self._previous)
        cells = sorted(np.flatnonzero(rising[:watched_cells]).tolist(), key=lambda cell: -peaks[cell])[:4]
        if abs(loss) > max(self._previous_loss, _LARGE_LOSS):
            cells.append(len(peaks))
        message = growth.coming_overflow(self.journal.rows(), self.journal.meta.layers, cells) if cells else None
        if message:
            self._warned = True
            warn(message)

    def lead_up(self) -> list[str]:
        return growth.lead_up(self.journal.rows(), self.journal.meta.layers)

    def last_gradient(self, column: int) -> float | None:
        rows = self.journal.rows()
        return float(rows["peaks"][-1, len(self.columns) + column]) if len(rows) else None

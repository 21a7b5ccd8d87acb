"""Turns a step's scan results into a row of the journal, and warns when growth is about to overflow."""

from __future__ import annotations

import os
import socket
import sys
import time
from typing import Sequence

import numpy as np

from ..errors import warn
from ..report import folder, growth
from ..report.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED, Journal, Meta
from ..scan.readings import Readings
from ..sites import Site

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Logbook:
    def __init__(self, layers: list[str], model: str, environment: dict[str, str]) -> None:
        script = sys.argv[0] if sys.argv else ""
        meta = Meta(layers, model, folder.rank(), folder.world_size(), os.getpid(), socket.gethostname(), time.time())
        meta.script, meta.environment = script, environment
        self.journal = Journal(meta)
        self.columns = {name: column for column, name in enumerate(layers)}
        self.learning_rate = float("nan")
        self._peaks = np.zeros(2 * len(layers))
        self._flags = np.zeros(2 * len(layers), np.uint8)
        self._previous = np.zeros(2 * len(layers))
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

    def enter(self, cells: Sequence[int], slots: slice | list[int], readings: Readings) -> None:
        """Fold these slots into the row being built."""
        kinds = np.array(
            readings.kinds[slots] if isinstance(slots, slice) else [readings.kinds[slot] for slot in slots], np.int8
        )
        where, measured = np.array(cells, np.intp), kinds >= 0
        np.maximum.at(self._peaks, where, readings.peaks[slots])
        self._flags[where[measured]] |= (MEASURED | kinds[measured] << KIND_SHIFT).astype(np.uint8)
        if readings.bad:
            numbers = range(len(readings.kinds))[slots] if isinstance(slots, slice) else slots
            for cell, slot in zip(cells, numbers):
                if slot in readings.bad:
                    self._flags[cell] |= HAS_NAN if readings.bad[slot][0] else HAS_INF

    def end_row(self, step: int, loss: float, scale: float | None) -> None:
        peaks, flags, layers = self._peaks, self._flags, len(self.columns)
        if scale:
            peaks[layers:] /= scale
        self.journal.append(step, loss, self.learning_rate, scale or np.nan, np.minimum(peaks, _FLOAT32_MAX), flags)
        if not self._warned and (peaks.max() > growth.WORTH_A_LOOK[0] or abs(loss) > growth.WORTH_A_LOOK[2]):
            self._look_ahead(loss, layers if scale else 2 * layers)
        self._previous, self._previous_loss = peaks, abs(loss)
        self._peaks, self._flags = np.zeros(2 * layers), np.zeros(2 * layers, np.uint8)

    def _look_ahead(self, loss: float, watched_cells: int) -> None:
        """Scaled gradients are left out: a GradScaler pushes them towards overflow on purpose."""
        peaks = self._peaks
        rising = (peaks > growth.WORTH_A_LOOK[self._flags >> KIND_SHIFT]) & (peaks > self._previous)
        cells = sorted(np.flatnonzero(rising[:watched_cells]).tolist(), key=lambda cell: -peaks[cell])[:4]
        if abs(loss) > max(self._previous_loss, growth.WORTH_A_LOOK[2]):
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

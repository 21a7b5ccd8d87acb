"""Turns a step's scan results into a row of the journal, and warns when growth is about to overflow."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from operator import attrgetter
from typing import Any, Iterable, Sequence

import numpy as np

from ..capture.inventory import Inventory, Item, LayerInfo
from ..core.arrays import F16, F32
from ..core.sites import Site
from ..native import compiled
from ..report import growth
from ..report.board import Board
from ..report.notices import warn
from ..scan.readings import WIDTHS, Readings
from ..storage import folder
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED, Journal, Meta

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGE_PEAK, _LARGE_LOSS = growth.WORTH_A_LOOK[[F16, F32]].tolist()
_FLAGS_BY_KIND = (*(MEASURED | kind << KIND_SHIFT for kind in range(len(WIDTHS))), 0)  # the last is NOT_MEASURED
_column_of, _column_of_item = attrgetter("column"), attrgetter("layer.column")


def _fold_in_python(row: list[float], flags: bytearray, cells: list[int], peaks: list[float], kinds: list[int]) -> None:
    for cell, peak, kind in zip(cells, peaks, kinds):
        if peak > row[cell]:
            row[cell] = peak
        flags[cell] |= _FLAGS_BY_KIND[kind]


_fold = _fold_in_python if compiled is None else compiled.fold


class History:
    """One model's journal, and the row that is being built for it."""

    def __init__(self, inventory: Inventory, model: str, environment: dict[str, str], writer: Any) -> None:
        names = list(inventory.columns)
        meta = Meta(names, model, folder.rank(), folder.world_size(), os.getpid(), socket.gethostname(), time.time())
        meta.script, meta.environment = sys.argv[0] if sys.argv else "", environment
        self.journal, self.board = Journal(meta), Board(writer)
        self._inventory, self._layers = inventory, len(names)
        self._learning_rate = math.nan
        self._peaks, self._previous = [0.0] * (2 * len(names)), [0.0] * (2 * len(names))
        self._flags = bytearray(2 * len(names))
        self._previous_loss = 0.0
        self._has_warned = False
        self.has_scaler = False  # though backward did not show it, as on a pipeline's earlier stages
        self._site: Site | None = None

    def note_site(self, site: Site | None) -> None:
        """The line that calls the model is all that can be known of the stack after SIGKILL."""
        if site is not None and site != self._site:
            self._site, self.journal.note.site = site, f"{site} (its last call of the model)"
            self.journal.save_note()

    def note_checkpoint(self, path: str | None) -> None:
        self.journal.note.last_checkpoint = path
        self.journal.save_note()

    def note_learning_rate(self, rate: float | None) -> None:
        self._learning_rate = math.nan if rate is None else rate

    def add_outputs(self, layers: Sequence[LayerInfo], readings: Readings, is_alone: bool) -> None:
        """Unless this model was alone in the call, the other models' layers are among these."""
        if is_alone:
            self._add(list(map(_column_of, layers)), readings)
            return
        for slot, layer in enumerate(layers):
            if layer.inventory is self._inventory:
                self._add([layer.column], readings.part(slot, slot + 1))

    def add_gradients(self, items: Iterable[Item | None], readings: Readings) -> None:
        self._add([self._layers + column for column in map(_column_of_item, items)], readings)

    def _add(self, cells: list[int], readings: Readings) -> None:
        _fold(self._peaks, self._flags, cells, readings.peaks, readings.kinds)
        for slot, counts in readings.bad.items():
            self._flags[cells[slot]] |= HAS_NAN if counts.nan else HAS_INF

    def end_row(self, step: int, loss: float, scale: float | None) -> None:
        peaks, flags, layers = self._peaks, self._flags, self._layers
        self._peaks, self._flags = [0.0] * (2 * layers), bytearray(2 * layers)
        if scale:
            peaks[layers:] = [peak / scale for peak in peaks[layers:]]
        highest = max(peaks)
        stored = peaks if highest <= _FLOAT32_MAX else [min(peak, _FLOAT32_MAX) for peak in peaks]
        self.journal.append(step, loss, self._learning_rate, scale or math.nan, stored, flags)
        if self.board.writer is not None:
            self.board.add("loss_scale", scale, step)
            self.board.add("largest_output", max(stored[:layers]) if any(flags[:layers]) else None, step)
            self.board.add("largest_gradient", max(stored[layers:]) if any(flags[layers:]) else None, step)
        if not self._has_warned and (highest > _LARGE_PEAK or abs(loss) > _LARGE_LOSS):
            # Scaled gradients are left out: a GradScaler pushes them towards overflow on purpose.
            self._look_ahead(np.array(peaks), flags, loss, layers if scale or self.has_scaler else 2 * layers)
        self._previous, self._previous_loss = peaks, abs(loss)

    def _look_ahead(self, peaks: np.ndarray, flags: bytearray, loss: float, watched_cells: int) -> None:
        kinds = np.frombuffer(flags, np.uint8) >> KIND_SHIFT
        rising = (peaks > growth.WORTH_A_LOOK[kinds]) & (peaks > self._previous)
        cells = sorted(np.flatnonzero(rising[:watched_cells]).tolist(), key=lambda cell: -peaks[cell])[:4]
        if abs(loss) > max(self._previous_loss, _LARGE_LOSS):
            cells.append(len(peaks))
        message = growth.coming_overflow(self.journal.rows(), self.journal.meta.layers, cells) if cells else None
        if message:
            self._has_warned = True
            warn(message)

    def lead_up(self) -> list[str]:
        return growth.lead_up(self.journal.rows(), self.journal.meta.layers)

    def growths(self) -> list[growth.Growth]:
        return [each for each, _ in growth.growths(self.journal.rows(), self.journal.meta.layers)]

    def last_gradient(self, layer: LayerInfo | None) -> float | None:
        """The largest of the last step, in that layer or else in the whole model."""
        rows = self.journal.rows()
        if not len(rows):
            return None
        gradients = rows["peaks"][-1, self._layers :]
        return float(gradients.max() if layer is None else gradients[layer.column])

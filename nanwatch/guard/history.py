"""Turns a step's scan results into a row of the journal, and warns when growth is about to overflow."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from typing import Any, Sequence

import numpy as np

from ..capture.inventory import Inventory, LayerInfo, TensorSlot
from ..capture.record import LayerReadings
from ..core.arrays import F32
from ..core.sites import Site
from ..report import growth
from ..report.board import Board
from ..report.notices import suppress_internal_errors, warn
from ..scan.readings import WIDTHS, Readings
from ..storage import folder
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED, Journal, Meta

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGE_BY_KIND = tuple(growth.WORTH_A_LOOK.tolist())
_LARGE_LOSS = _LARGE_BY_KIND[F32]
_FLAGS_BY_KIND = (*(MEASURED | kind << KIND_SHIFT for kind in range(len(WIDTHS))), 0)  # the last is NOT_MEASURED


def _column_of(owner: LayerInfo | TensorSlot) -> int:
    return owner.layer.column if isinstance(owner, TensorSlot) else owner.column


def _fold(
    row: Any, flags: Any, first: int, owners: Sequence[Any], peaks: list[float], kinds: list[int], scale: float
) -> bool:
    """Each owner is a layer or one of its items, and has a cell from `first` on. Returns whether a peak is large."""
    is_large = False
    for owner, peak, kind in zip(owners, peaks, kinds):
        cell, size = first + _column_of(owner), peak / scale
        if size > row[cell]:
            row[cell] = min(size, _FLOAT32_MAX)
        flags[cell] |= _FLAGS_BY_KIND[kind]
        is_large = is_large or size > _LARGE_BY_KIND[kind]
    return is_large


class History:
    """One model's journal, and the row that is being built for it."""

    def __init__(self, inventory: Inventory, model: str, environment: dict[str, str], writer: Any) -> None:
        names = list(inventory.columns)
        meta = Meta(names, model, folder.rank(), folder.world_size(), os.getpid(), socket.gethostname(), time.time())
        meta.script, meta.environment = sys.argv[0] if sys.argv else "", environment
        self.journal, self.board = Journal(meta), Board(writer)
        self._inventory, self._layers = inventory, len(names)
        self._learning_rate = math.nan
        self._is_large = False  # some peak of the row, for its type
        self._has_warned = False
        self.has_scaler = False  # though backward did not show it, as on a pipeline's earlier stages
        self._site: Site | None = None

    def note_site(self, site: Site | None) -> None:
        """The line that calls the model is all that can be known of the stack after SIGKILL."""
        if site is not None and site != self._site:
            with suppress_internal_errors("journal"):
                self._site, self.journal.note.site = site, f"{site} (its last call of the model)"
                self.journal.save_note()

    def note_checkpoint(self, path: str | None) -> None:
        self.journal.note.last_checkpoint = path
        self.journal.save_note()

    def note_learning_rate(self, rate: float | None) -> None:
        self._learning_rate = math.nan if rate is None else rate

    def add_outputs(self, outputs: LayerReadings, is_alone: bool) -> None:
        """Unless this model was alone in the call, the other models' layers are among these."""
        if is_alone:
            self._add(0, outputs.layers, outputs.readings, 1.0)
            return
        for index, layer in enumerate(outputs.layers):
            if layer.inventory is self._inventory:
                self._add(0, [layer], outputs.readings.part(index, index + 1), 1.0)

    def add_gradients(self, slots: Sequence[TensorSlot | None], readings: Readings, scale: float | None) -> None:
        self._add(self._layers, slots, readings, scale or 1.0)

    def _add(self, first: int, owners: Sequence[Any], readings: Readings, scale: float) -> None:
        flags = self.journal.flags
        if _fold(self.journal.peaks, flags, first, owners, readings.peaks, readings.kinds, scale):
            self._is_large = True
        for index in readings.bad:
            flags[first + _column_of(owners[index])] |= HAS_NAN if readings.bad[index].nan else HAS_INF

    def end_row(self, step: int, loss: float, scale: float | None) -> None:
        is_large, self._is_large = self._is_large, False
        self.journal.append(step, loss, self._learning_rate, scale or math.nan)
        if self.board.writer is not None:
            self._add_to_board(step, scale)
        if (is_large or abs(loss) > _LARGE_LOSS) and not self._has_warned:
            # Scaled gradients are left out: a GradScaler pushes them towards overflow on purpose.
            self._look_ahead(self._layers if scale or self.has_scaler else 2 * self._layers)

    def _add_to_board(self, step: int, scale: float | None) -> None:
        (row,) = self.journal.rows(last=1)
        self.board.add("loss_scale", scale, step)
        for name, cells in ("largest_output", slice(self._layers)), ("largest_gradient", slice(self._layers, None)):
            if row["flags"][cells].any():
                self.board.add(name, float(row["peaks"][cells].max()), step)

    def _look_ahead(self, watched_cells: int) -> None:
        rows = self.journal.rows(last=2)
        if len(rows) < 2:
            return
        before, now = rows
        peaks = now["peaks"]
        rising = (peaks > growth.WORTH_A_LOOK[now["flags"] >> KIND_SHIFT]) & (peaks > before["peaks"])
        cells = sorted(np.flatnonzero(rising[:watched_cells]).tolist(), key=lambda cell: -peaks[cell])[:4]
        if abs(now["loss"]) > max(abs(before["loss"]), _LARGE_LOSS):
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
        rows = self.journal.rows(last=1)
        if not len(rows):
            return None
        gradients = rows["peaks"][-1, self._layers :]
        return float(gradients.max() if layer is None else gradients[layer.column])

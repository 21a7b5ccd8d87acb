"""What one thread has done since its last backward call."""

from __future__ import annotations

import weakref
from itertools import groupby
from operator import attrgetter
from typing import Any, Sequence

from ..diagnose.tape import Entry, Tape
from ..diagnose.trace import Tracer
from ..scan.choose import sheet_for
from ..scan.readings import Readings
from ..scan.sheet import Sheet
from .inventory import LayerInfo
from .snapshot import Snapshot

_MAX_EVALUATIONS = 4
_subject_of, _column_of = attrgetter("subject"), attrgetter("column")


class Progress:
    def __init__(self) -> None:
        self.tape = Tape()
        self._evaluations = 0
        self.sheet: Sheet | None = None
        self.tracer: Tracer | None = None  # only at level="op"
        self.layers: list[LayerInfo] = []  # whose output each of the sheet's first slots holds
        self.spans: list[tuple[weakref.ref[Entry], int, int]] = []
        self.flagged: list[tuple[LayerInfo, bool]] = []  # non-finite outputs in order, and whether they held NaN
        self.calls: list[Entry] = []  # the latest training calls
        self.last_call: Entry | None = None
        self.snapshots: dict[Any, Snapshot] = {}  # the earliest of this step for each layer called
        self.scaled: list[tuple[Any, Any]] = []  # (scaler, the loss before scaling)

    def sheet_near(self, tensor: Any) -> Sheet:
        if self.sheet is None:
            self.sheet = sheet_for(tensor)
        return self.sheet

    def flush(self) -> None:
        """Scan the outputs that were put off, and let go of them."""
        if self.sheet:
            self.sheet.flush()

    def read(
        self, groups: Sequence[Sequence[Any]], loose: Sequence[Any] = (), log: bool = True
    ) -> tuple[Readings, list[int]]:
        """Scan `loose` tensors of any type and `groups` of floating-point ones, and wait for all of this step's scans.

        Returns the readings and the first slot of `loose` and of each group.
        """
        sheet = (
            self.sheet_near(next(tensor for group in (*groups, loose) for tensor in group))
            if self.sheet is None
            else self.sheet
        )
        layers, spans, self.layers, self.spans = self.layers, self.spans, [], []
        starts = [sheet.slots]
        for tensor in loose:
            sheet.add(tensor)
        for group in groups:
            starts.append(sheet.slots)
            if group:
                sheet.add_floats(group)
        readings = sheet.read()
        self._note_layers(readings, layers, spans, log)
        return readings, starts

    def _note_layers(self, readings: Readings, layers: list[LayerInfo], spans: list[Any], log: bool) -> None:
        bad = sorted(slot for slot in readings.bad if slot < len(layers))
        self.flagged += [(layers[slot], bool(readings.bad[slot][0])) for slot in bad]
        for ref, start, end in spans:
            entry = ref()
            if entry is not None:
                entry.scanned = layers[start:end]
                entry.flagged = [layers[slot] for slot in bad if start <= slot < end]
        first = 0
        for subject, run in groupby(layers if log else (), _subject_of):
            cells = list(map(_column_of, run))
            subject.logbook.enter(cells, first, readings)
            first += len(cells)

    def end_step(self) -> None:
        self.flagged, self.calls, self.snapshots, self.scaled, self.last_call = [], [], {}, [], None
        self._evaluations = 0
        self.drop_trace()

    def after_evaluation(self, entry: Entry) -> None:
        """With gradients on, a backward may still follow; after a few such calls it is taken for a validation loop."""
        self._evaluations += 1
        if not self.calls and (self._evaluations > _MAX_EVALUATIONS or not entry.ambient.gradients):
            self.drop_trace()
            self._evaluations = 0

    def make_room(self) -> None:
        """Many calls have had no backward. Those whose results are still in use live on through the tape."""
        self.calls = self.calls[-1:]
        del self.flagged[1024:]

    def drop_trace(self) -> None:
        if self.tracer:
            self.tracer.close()
            self.tracer = None

    def clear(self) -> None:
        self.end_step()
        self.tape.clear()
        self.layers, self.spans = [], []
        sheet, self.sheet = self.sheet, None
        if sheet:
            sheet.close()

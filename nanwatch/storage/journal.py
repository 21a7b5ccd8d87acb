"""Keeps a ring of recent steps in a memory-mapped file, which the kernel preserves when the process is killed.

The file holds, in this order: a header, the words of `Journal.now`, the `Note`, the `RunInfo`, and the rows.
docs/formats.md describes the layout.
"""

# The dataclasses' annotations are evaluated when a journal is read, so they keep to what Python 3.8 can evaluate.
import json
import struct
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Dict, List, Optional

import numpy as np

from ..core import plain
from ..errors import UnreadableFile
from .mapping import map_file

VERSION = 1

# The indices of the words in `Journal.now`.
STEP = 0
PASS = 1  # an index into `PASSES`
LAYER = 2  # an index into `RunInfo.layers`, or -1 outside the model
WRITTEN = 3  # the number of rows that were ever written

# The values of the word PASS, and their names.
IDLE = 0
FORWARD = 1
BACKWARD = 2
UPDATE = 3
EVALUATION = 4
DIAGNOSIS = 5
PASSES = ("between passes", "forward", "backward", "optimizer", "evaluation", "diagnosis")

# The bits of a cell's flags.
HAS_NAN = 1
HAS_INF = 2
MEASURED = 4
KIND_SHIFT = 3  # bits 3 and 4 hold the element type, numbered as in the scan

_MAGIC = b"NWJOURNL"
_HEADER = struct.Struct("<8s4I")  # magic, version, bytes of RunInfo, layers, capacity in rows
_NOW = struct.Struct("<4q")
_SCALARS = struct.Struct("<q4d")  # the start of a row, as in `row_type`
_NOW_OFFSET = 24
_NOTE_OFFSET = 64
_META_OFFSET = 8192

_CELLS_PER_LAYER = 2
_PEAK_BYTES = 4
_FLAGS_BYTES = 1
_NO_LAYER = -1

_TARGET_RING_BYTES = 2 << 20
_MIN_ROWS = 64
_MAX_ROWS = 256
_MAX_NOTE_FIELD_LENGTH = 300

# A file that is beyond these limits is damaged.
_MAX_FILE_BYTES = 256 << 20
_MAX_WRITTEN = 1 << 62


@dataclass
class RunInfo:
    """Holds what is known when the watch begins. It is written once."""

    layers: List[str]
    model: str = ""
    rank: int = 0
    world_size: int = 1
    pid: int = 0
    host: str = ""
    started: float = 0.0
    script: str = ""
    environment: Dict[str, str] = field(default_factory=dict)


@dataclass
class Note:
    """Holds what changes only now and then, such as how the run ended."""

    ended: Optional[str] = None  # "finished", "stopped" or "exception"; None while running, and after a signal
    ended_at: float = 0.0
    exception: Optional[str] = None
    site: Optional[str] = None
    stack_file: Optional[str] = None
    sees_crashes: bool = True  # False if faulthandler was the user's, so that only SIGTERM reaches the stack file
    last_checkpoint: Optional[str] = None
    onset: Optional[int] = None  # of a blow-up that the run has not come back from
    loader_exception: Optional[str] = None  # one that ended a DataLoader's thread
    thread_exception: Optional[str] = None  # the latest that ended any other thread
    thread: Optional[str] = None  # that thread's name
    position: Dict[str, int] = field(default_factory=dict)  # the toolkit's counters at an exception


@dataclass(frozen=True)
class SavedJournal:
    """Holds a journal that was read from its file. `step`, `running` and `layer` say where the process was last."""

    meta: RunInfo
    note: Note
    step: int
    running: str  # one of `PASSES`
    layer: Optional[str]
    rows: Any  # an array of `row_type`, the oldest first


def row_type(layer_count: int) -> np.dtype:
    """Return the type of one step's row.

    Cell i is about the output of layer i, and cell `layer_count` + i about the gradients of that layer's parameters.
    """
    cell_count = _CELLS_PER_LAYER * layer_count
    return np.dtype(
        [
            ("step", "<i8"),
            ("time", "<f8"),
            ("loss", "<f8"),
            ("learning_rate", "<f8"),
            ("loss_scale", "<f8"),
            ("peaks", "<f4", (cell_count,)),
            ("flags", "u1", (cell_count,)),
        ]
    )


class Journal:
    """Writes one model's journal. It stays in memory until `move_to` gives it a file.

    The hot path writes directly into three views. `now` says where the run is. `peaks` and `flags` are the cells of the
    next row, which `append` completes.
    """

    def __init__(self, meta: RunInfo) -> None:
        self.meta = meta
        self.note = Note()
        self._row_type = row_type(len(meta.layers))
        row_bytes = self._row_type.itemsize

        self._next_row = memoryview(bytearray(row_bytes))
        self._blank_row = bytes(row_bytes)
        flags_offset = _SCALARS.size + _PEAK_BYTES * _CELLS_PER_LAYER * len(meta.layers)
        self.peaks = self._next_row[_SCALARS.size : flags_offset].cast("f")
        self.flags = self._next_row[flags_offset:]

        meta_text = json.dumps(plain.to_plain(meta)).encode()
        self._capacity = int(np.clip(_TARGET_RING_BYTES // row_bytes, _MIN_ROWS, _MAX_ROWS))
        self._rows_offset = _META_OFFSET + len(meta_text)
        content = bytearray(self._rows_offset + self._capacity * row_bytes)
        _HEADER.pack_into(content, 0, _MAGIC, VERSION, len(meta_text), len(meta.layers), self._capacity)
        content[_META_OFFSET : self._rows_offset] = meta_text
        self._use_memory(content)
        self.now[LAYER] = _NO_LAYER
        self._save_note()

    def _use_memory(self, content: Any) -> None:
        """Keep the journal in this buffer from now on. `now` becomes a new view."""
        self._content = content
        self.now = memoryview(content)[_NOW_OFFSET:_NOTE_OFFSET].cast("q")
        self._ring = np.frombuffer(content, self._row_type, self._capacity, self._rows_offset)

    def move_to(self, file: BinaryIO) -> None:
        """Keep the journal in this empty file from now on. The file is mapped into memory, and then closed.

        It is written in full first, because touching a hole in a mapped file on a full disk raises SIGBUS.
        """
        with file:
            file.write(self._content)
            file.flush()
            self._use_memory(map_file(file, len(self._content)))

    def leave_file(self) -> None:
        """Go on in ordinary memory, so that the file no longer changes and can be deleted."""
        self._use_memory(bytearray(self._content))

    def update_note(self, **fields: Any) -> None:
        """Set these fields of the note, and write it."""
        self.note = replace(self.note, **fields)
        self._save_note()

    def _save_note(self) -> None:
        """Write the note as JSON. Its room is fixed, so long texts are cut short."""
        fields = dict(vars(self.note))
        for name, value in fields.items():
            if isinstance(value, str):
                fields[name] = value[:_MAX_NOTE_FIELD_LENGTH]
        text = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
        room = _META_OFFSET - _NOTE_OFFSET
        self._content[_NOTE_OFFSET:_META_OFFSET] = text[:room].ljust(room)

    def append(self, step: int, loss: float, rate: float, scale: float) -> None:
        """Write the next row, with this learning rate and loss scale, and clear its cells for the one after."""
        row = self._next_row
        now = self.now
        _SCALARS.pack_into(row, 0, step, time.time(), loss, rate, scale)
        offset = self._rows_offset + (now[WRITTEN] % self._capacity) * len(row)
        self._content[offset : offset + len(row)] = row
        row[:] = self._blank_row
        now[WRITTEN] += 1

    def rows(self, last: Optional[int] = None) -> np.ndarray:
        """Return a copy of the rows, or of the `last` few, the oldest first."""
        return _rows_in_order(self._ring, self.now[WRITTEN], last)


def _rows_in_order(ring: np.ndarray, written: int, last: Optional[int] = None) -> np.ndarray:
    """Copy rows out of the ring. The row that is overwritten next is left out: a kill may have left it half written."""
    if not last:
        last = len(ring) - 1
    count = min(written, last)
    indices = np.arange(written - count, written) % len(ring)
    return ring[indices]


def read_journal(path: Path) -> SavedJournal:
    """Read a journal, or raise UnreadableFile."""
    content = plain.read_bytes(path, _MAX_FILE_BYTES)
    if not content.startswith(_MAGIC):
        raise UnreadableFile("not a nanwatch journal")
    if len(content) < _META_OFFSET:
        raise UnreadableFile("the journal is truncated")
    _, version, meta_bytes, layer_count, capacity = _HEADER.unpack_from(content)
    plain.check_version("journal", version, VERSION)

    # The size is checked before `row_type` is called, which fails for a damaged count of layers.
    rows_offset = _META_OFFSET + meta_bytes
    row_bytes = _SCALARS.size + (_PEAK_BYTES + _FLAGS_BYTES) * _CELLS_PER_LAYER * layer_count
    if not capacity or len(content) != rows_offset + capacity * row_bytes:
        raise UnreadableFile("the journal is truncated or damaged")

    meta = plain.from_plain(RunInfo, plain.parse_json(content[_META_OFFSET:rows_offset]))
    step, pass_index, layer_index, written = _NOW.unpack_from(content, _NOW_OFFSET)
    is_in_range = 0 <= pass_index < len(PASSES) and layer_index < layer_count and 0 <= written < _MAX_WRITTEN
    if len(meta.layers) != layer_count or not is_in_range:
        raise UnreadableFile("the journal is damaged")

    layer = None
    if layer_index >= 0:
        layer = meta.layers[layer_index]
    ring = np.frombuffer(content, row_type(layer_count), capacity, rows_offset)
    return SavedJournal(meta, _read_note(content), step, PASSES[pass_index], layer, _rows_in_order(ring, written))


def _read_note(content: bytes) -> Note:
    try:
        return plain.from_plain(Note, plain.parse_json(content[_NOTE_OFFSET:_META_OFFSET]))
    except UnreadableFile:
        return Note()  # the process was killed while it wrote the note

"""The journal: a ring of recent steps in a memory-mapped file, which the kernel keeps when the process is killed.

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
from .mapping import mapped

VERSION = 1
_MAGIC = b"NWJOURNL"
_HEADER = struct.Struct("<8s4I")  # magic, version, bytes of Meta, layers, rows
_SCALARS = struct.Struct("<q4d")  # with which a row begins, as in `row_type`
_NOW_AT, _NOTE_AT, _META_AT = 24, 64, 8192
_MAX_BYTES = 256 << 20

# The words of `Journal.now`.
STEP, PASS, LAYER, WRITTEN = range(4)
PASSES = ("between passes", "forward", "backward", "optimizer", "evaluation", "diagnosis")
IDLE, FORWARD, BACKWARD, UPDATE, EVALUATION, DIAGNOSIS = range(6)

# The bits of a cell's flags. Bits 3 and 4 hold the element type, numbered as in the scan.
HAS_NAN, HAS_INF, MEASURED, KIND_SHIFT = 1, 2, 4, 3


@dataclass
class Meta:
    """What is known when the watch begins."""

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
    """What changes now and then."""

    ended: Optional[str] = None  # "finished", "stopped" or "exception"; None while running, and after a signal
    ended_at: float = 0.0
    exception: Optional[str] = None
    site: Optional[str] = None
    stack_file: Optional[str] = None
    sees_crashes: bool = True  # False if faulthandler was the user's, so that only SIGTERM reaches the stack file
    last_checkpoint: Optional[str] = None
    loader_exception: Optional[str] = None  # one that ended a DataLoader's thread
    thread_exception: Optional[str] = None  # the latest that ended any other thread
    thread: Optional[str] = None  # that thread's name
    position: Dict[str, int] = field(default_factory=dict)  # the toolkit's counters at an exception


def row_type(layers: int) -> np.dtype:
    """Cell i is layer i's output, and cell layers + i the gradients of its parameters."""
    scalars = [("step", "<i8"), ("time", "<f8"), ("loss", "<f8"), ("learning_rate", "<f8"), ("loss_scale", "<f8")]
    return np.dtype([*scalars, ("peaks", "<f4", (2 * layers,)), ("flags", "u1", (2 * layers,))])


@dataclass
class SavedJournal:
    """A journal as read back, with its rows oldest first."""

    meta: Meta
    note: Note
    step: int
    running: str
    layer: Optional[str]
    rows: Any


class Journal:
    """Lives in memory until it is given a file. `peaks` and `flags` are the cells of the next row, to be filled in."""

    def __init__(self, meta: Meta) -> None:
        self.meta, self.note = meta, Note()
        self._type = row_type(len(meta.layers))
        self._row, self._blank_row = memoryview(bytearray(self._type.itemsize)), bytes(self._type.itemsize)
        cells = self._row[_SCALARS.size :]
        self.peaks, self.flags = cells[: 8 * len(meta.layers)].cast("f"), cells[8 * len(meta.layers) :]
        self._capacity = int(np.clip((2 << 20) // self._type.itemsize, 64, 256))
        text = json.dumps(plain.to_plain(meta)).encode()
        self._rows_at = _META_AT + len(text)
        content = bytearray(self._rows_at + self._capacity * self._type.itemsize)
        _HEADER.pack_into(content, 0, _MAGIC, VERSION, len(text), len(meta.layers), self._capacity)
        content[_META_AT : self._rows_at] = text
        self._use(content)
        self.now[LAYER] = -1
        self.save_note()

    def _use(self, content: Any) -> None:
        self._content = content
        self.now = memoryview(content)[_NOW_AT:_NOTE_AT].cast("q")
        self._rows = np.frombuffer(content, self._type, self._capacity, self._rows_at)

    def move_to(self, file: BinaryIO) -> None:
        """The file is written in full first: touching a hole in a mapped file on a full disk raises SIGBUS."""
        with file:
            file.write(self._content)
            file.flush()
            self._use(mapped(file, len(self._content)))

    def leave_file(self) -> None:
        self._use(bytearray(self._content))

    def update_note(self, **fields: Any) -> None:
        """Set these fields of the note, and write it."""
        self.note = replace(self.note, **fields)
        self.save_note()

    def save_note(self) -> None:
        shortened = {key: value[:300] if isinstance(value, str) else value for key, value in vars(self.note).items()}
        room = _META_AT - _NOTE_AT
        text = json.dumps(shortened, ensure_ascii=False).encode(errors="replace")
        self._content[_NOTE_AT:_META_AT] = text[:room].ljust(room)

    def append(self, step: int, loss: float, rate: float, scale: float) -> None:
        """Write the next row, and clear its cells for the one after."""
        row, now = self._row, self.now
        _SCALARS.pack_into(row, 0, step, time.time(), loss, rate, scale)
        at = self._rows_at + now[WRITTEN] % self._capacity * len(row)
        self._content[at : at + len(row)] = row
        row[:] = self._blank_row
        now[WRITTEN] += 1

    def rows(self, last: Optional[int] = None) -> np.ndarray:
        return _in_order(self._rows, self.now[WRITTEN], last)


def _in_order(ring: np.ndarray, written: int, last: Optional[int] = None) -> np.ndarray:
    """The slot that is written next is left out, since a kill may have torn it."""
    count = min(written, last or len(ring) - 1)
    return ring[np.arange(written - count, written) % len(ring)]


def read_journal(path: Path) -> SavedJournal:
    content = plain.read_bytes(path, _MAX_BYTES)
    if not content.startswith(_MAGIC):
        raise UnreadableFile("not a nanwatch journal")
    if len(content) < _META_AT:
        raise UnreadableFile("the journal is truncated")
    _, version, meta_bytes, layers, capacity = _HEADER.unpack_from(content)
    plain.check_version("journal", version, VERSION)
    rows_at = _META_AT + meta_bytes
    if not capacity or len(content) != rows_at + capacity * (40 + 10 * layers):
        raise UnreadableFile("the journal is truncated or damaged")
    meta = plain.from_plain(Meta, plain.parse_json(content[_META_AT:rows_at]))
    step, running, layer, written = struct.unpack_from("<4q", content, _NOW_AT)
    if len(meta.layers) != layers or not (0 <= running < len(PASSES) and layer < layers and 0 <= written < 1 << 62):
        raise UnreadableFile("the journal is damaged")
    try:
        note = plain.from_plain(Note, plain.parse_json(content[_NOTE_AT:_META_AT]))
    except UnreadableFile:
        note = Note()  # killed while it was being written
    rows = _in_order(np.frombuffer(content, row_type(layers), capacity, rows_at), written)
    return SavedJournal(meta, note, step, PASSES[running], meta.layers[layer] if layer >= 0 else None, rows)

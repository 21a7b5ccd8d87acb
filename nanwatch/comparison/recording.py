"""Holds one step as data, and saves and loads it. Comparing a recording needs no model code.

The names of the dataclasses' fields are the keys in the file, so they must not change.
"""

# The dataclasses' annotations are evaluated when a file is read, so they use only what Python 3.8 can evaluate.
import dataclasses
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Tuple

from ..core import plain
from ..core.arrays import Array
from ..core.calls import NotPortable, OpCall
from ..errors import UnreadableFile
from ..report.console import progress
from ..storage.archive import Stored, StoredCall, load_call, open_archive, store_call, write_archive

VERSION = 1
_FORMAT = "recording"
_INDEX = "recording.json"


@dataclass(frozen=True)
class OpInfo:
    """Names an op, and says where it is in the step and in the code."""

    name: str
    inputs: List[int]  # each value of the step has a number
    outputs: List[int]
    layer: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    source: Optional[str] = None
    skipped: Optional[str] = None  # why it cannot be compared


@dataclass
class RecordedOp:
    """Holds one op with its inputs, results and gradients. An op that is skipped has no call."""

    node: OpInfo
    call: Optional[OpCall] = None  # its seeds are the gradients that entered it
    outputs: List[Optional[Array]] = field(default_factory=list)
    gradients: List[Optional[Array]] = field(default_factory=list)  # its part of each input's gradient


@dataclass
class Recording:
    """Holds every op of one step, in the order of forward."""

    device: str
    environment: Dict[str, str]
    ops: List[RecordedOp]


@dataclass
class _StoredOp:
    """Holds a RecordedOp in the index of the file, with a key in place of each array."""

    node: OpInfo
    call: Optional[StoredCall]
    outputs: List[Optional[Stored]]
    gradients: List[Optional[Stored]]


@dataclass
class _Index:
    """Holds a Recording in the index of the file."""

    device: str
    environment: Dict[str, str]
    ops: List[_StoredOp]


class _ArraysToSave:
    """Gives each array a key. An array that several ops use is saved once."""

    def __init__(self) -> None:
        self._by_id: Dict[int, Tuple[Stored, Array]] = {}

    def add(self, array: Array) -> Stored:
        if id(array) not in self._by_id:
            key = str(len(self._by_id))
            self._by_id[id(array)] = (Stored(key, array.dtype), array)
        stored, _ = self._by_id[id(array)]
        return stored

    def all(self) -> List[Tuple[Stored, Array]]:
        return list(self._by_id.values())


def save_recording(path: Any, recording: Recording) -> None:
    """Write a recording to a file. The file appears only when it is complete."""
    arrays = _ArraysToSave()
    ops = [_store_op(op, arrays) for op in recording.ops]
    index = plain.dumps(_FORMAT, VERSION, _Index(recording.device, recording.environment, ops))

    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.part")
    try:
        members = ((stored.key, array.data) for stored, array in progress(arrays.all(), "Saving"))
        write_archive(draft, members, {_INDEX: index})
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _store_op(op: RecordedOp, arrays: _ArraysToSave) -> _StoredOp:
    """Convert an op for the index. One whose arguments cannot be saved is marked as skipped."""
    info = op.node
    call = None
    if op.call is not None:
        try:
            call = store_call(op.call, lambda _name, array: arrays.add(array))
        except NotPortable as reason:
            info = dataclasses.replace(info, skipped=str(reason))
    outputs = _convert_each(arrays.add, op.outputs)
    gradients = _convert_each(arrays.add, op.gradients)
    return _StoredOp(info, call, outputs, gradients)


def load_recording(path: Path) -> Recording:
    """Read a recording. Raise UnreadableFile if the file is not one, or is damaged."""
    with open_archive(path) as archive:
        index = plain.loads(_FORMAT, VERSION, _Index, archive.read(_INDEX))
        loaded: Dict[Tuple[str, str], Array] = {}

        def load(stored: Stored) -> Array:
            key = (stored.key, stored.dtype)
            if key not in loaded:
                loaded[key] = archive.array(stored)
            return loaded[key]

        ops = [_load_op(op, load) for op in index.ops]
    return Recording(index.device, index.environment, ops)


def check_recording(path: Path) -> None:
    """Raise UnreadableFile if a file is not a recording. This is quick, so it runs before Paddle is started."""
    with open_archive(path) as archive:
        plain.loads(_FORMAT, VERSION, _Index, archive.read(_INDEX))


def _load_op(stored: _StoredOp, load: Callable[[Stored], Array]) -> RecordedOp:
    outputs = _convert_each(load, stored.outputs)
    gradients = _convert_each(load, stored.gradients)
    call = None
    if stored.call is not None:
        call = load_call(stored.call, load)
    op = RecordedOp(stored.node, call, outputs, gradients)
    if not _is_consistent(op):
        raise UnreadableFile("the recording is damaged")
    return op


def _is_consistent(op: RecordedOp) -> bool:
    """Return whether each array of an op belongs to one of its numbered inputs or outputs."""
    if len(op.outputs) > len(op.node.outputs):
        return False
    if op.call is None:
        return True
    input_count = len(op.node.inputs)
    if len(op.call.inputs) != input_count or len(op.gradients) > input_count:
        return False
    return all(index < len(op.outputs) for index in op.call.seeds)


def _convert_each(convert: Callable[[Any], Any], items: List[Any]) -> List[Any]:
    """Convert each item of a list, except that None stays None."""
    converted: List[Any] = []
    for item in items:
        if item is None:
            converted.append(None)
        else:
            converted.append(convert(item))
    return converted

"""One step as data: every op with its inputs, results and gradients. Comparing it needs no model code."""

# The dataclasses' annotations are evaluated when a file is read, so they keep to what Python 3.8 can evaluate.
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

from ..core import plain
from ..core.arrays import Array
from ..core.calls import NotPortable, OpCall
from ..errors import UnreadableFile
from ..report.console import progress
from ..storage.archive import Stored, StoredCall, load_call, open_archive, store_call, write_archive

VERSION = 1
_INDEX = "recording.json"


@dataclass
class OpInfo:
    """An op and its place in the step. Values go by number."""

    name: str
    inputs: List[int]
    outputs: List[int]
    layer: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    source: Optional[str] = None
    skipped: Optional[str] = None


@dataclass
class RecordedOp:
    node: OpInfo
    call: Optional[OpCall] = None  # its seeds are the gradients that entered it
    outputs: List[Optional[Array]] = field(default_factory=list)
    gradients: List[Optional[Array]] = field(default_factory=list)  # its share of each input's gradient


@dataclass
class Recording:
    device: str
    environment: Dict[str, str]
    ops: List[RecordedOp]


@dataclass
class _StoredOp:
    node: OpInfo
    call: Optional[StoredCall]
    outputs: List[Optional[Stored]]
    gradients: List[Optional[Stored]]


@dataclass
class _Index:
    device: str
    environment: Dict[str, str]
    ops: List[_StoredOp]


def save_recording(path: Any, recording: Recording) -> None:
    kept: Dict[int, Tuple[Stored, Array]] = {}

    def store(_: str, array: Array) -> Stored:
        return kept.setdefault(id(array), (Stored(str(len(kept)), array.dtype), array))[0]

    ops = []
    for op in recording.ops:
        try:
            call = store_call(op.call, store) if op.call else None
        except NotPortable as reason:
            call, op.node.skipped = None, str(reason)
        outputs, gradients = (
            [store("", array) if array else None for array in arrays] for arrays in (op.outputs, op.gradients)
        )
        ops.append(_StoredOp(op.node, call, outputs, gradients))
    index = plain.dumps("recording", VERSION, _Index(recording.device, recording.environment, ops))
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.part")
    try:
        write_archive(
            draft,
            ((stored.key, array.data) for stored, array in progress(list(kept.values()), "Saving")),
            {_INDEX: index},
        )
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load_recording(path: Path) -> Recording:
    with open_archive(path) as archive:
        index = plain.loads("recording", VERSION, _Index, archive.read(_INDEX))
        cache: Dict[Tuple[str, str], Array] = {}

        def load(stored: Stored) -> Array:
            if (stored.key, stored.dtype) not in cache:
                cache[stored.key, stored.dtype] = archive.array(stored)
            return cache[stored.key, stored.dtype]

        ops = []
        for op in index.ops:
            outputs, gradients = (
                [load(item) if item else None for item in items] for items in (op.outputs, op.gradients)
            )
            call = load_call(op.call, load) if op.call else None
            sizes_agree = call is None or (
                len(call.inputs) == len(op.node.inputs) >= len(gradients) and max(call.seeds, default=-1) < len(outputs)
            )
            if not sizes_agree or len(outputs) > len(op.node.outputs):
                raise UnreadableFile("the recording is damaged")
            ops.append(RecordedOp(op.node, call, outputs, gradients))
    return Recording(index.device, index.environment, ops)


def check_recording(path: Path) -> None:
    """A quick refusal of the wrong file, before Paddle is started for it."""
    with open_archive(path) as archive:
        plain.loads("recording", VERSION, _Index, archive.read(_INDEX))

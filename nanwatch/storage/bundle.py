"""A fault's folder: its report, and what it takes to run the op again elsewhere."""

# The dataclass's annotations are evaluated when a bundle is read, so they keep to what Python 3.8 can evaluate.
import dataclasses
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional

import numpy as np

from ..core import plain
from ..core.arrays import Array
from ..core.calls import NotPortable, OpCall, Target
from ..core.trees import leaves
from ..errors import UnreadableFile
from ..fault import Fault, Sample, summarise
from ..messages import say, table
from .archive import Stored, StoredCall, load_call, open_archive, store_call, write_archive
from .folder import create_private, new_folder

REPORT_VERSION, BUNDLE_VERSION = 2, 2
REPORT = "report.json"


@dataclass
class Manifest:
    environment: Dict[str, str] = field(default_factory=dict)
    call: Optional[StoredCall] = None
    no_call: Optional[str] = None  # why there is none
    backward: bool = False
    index: int = 0
    mask: Optional[Stored] = None
    synthetic: bool = False  # the inputs are random numbers in the real ones' ranges
    batch: Dict[str, Stored] = field(default_factory=dict)


class Contents(NamedTuple):
    call: Optional[OpCall]
    target: Optional[Target]
    batch: Mapping[str, Array]
    environment: Dict[str, str]
    script: Callable[[], str]  # makes repro.py


def _write_text(path: Path, text: str) -> None:
    with create_private(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _lookalike(array: Array) -> Array:
    """Random values in the same range, with the extremes and the kinds of non-finite value that decide most faults."""
    summary, random = summarise(array), np.random.RandomState(0)
    low, high = summary.min or 0.0, summary.max or 0.0
    share = random.uniform(size=array.data.size)
    values = low * (1 - share) + high * share
    marks = [low, high, np.clip(summary.abs_min or 0.0, low, high)]
    marks += [
        value for value, count in ((np.nan, summary.nan), (np.inf, summary.posinf), (-np.inf, summary.neginf)) if count
    ]
    values[: len(marks)] = marks[::-1][: values.size]
    return Array((values if array.is_float else values.round()).reshape(array.data.shape), "float64").astype(
        array.dtype
    )


def _size(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _add_call(folder: Path, manifest: Manifest, contents: Contents, limit: int) -> int:
    call, target = contents.call, contents.target
    assert call is not None and target is not None
    arrays: Dict[str, np.ndarray] = {}

    def store(key: str, array: Array) -> Stored:
        arrays[key] = (_lookalike(array) if manifest.synthetic else array).data
        return Stored(key, array.dtype)

    if manifest.synthetic and leaves([call.args, call.kwargs], np.ndarray):
        raise NotPortable(say("no_repro.data"))
    stored = store_call(call, store)
    mask = None if target.mask is None or manifest.synthetic else store("mask", Array(np.asarray(target.mask), "bool"))
    if _size(arrays) > limit:
        raise NotPortable(say("no_repro.size", size=_size(arrays) / 2**20))
    script = contents.script()
    write_archive(folder / "data.npz", arrays.items())
    _write_text(folder / "repro.py", script)
    manifest.call, manifest.backward, manifest.index, manifest.mask = stored, target.backward, target.index, mask
    return _size(arrays)


def write_bundle(parent: Path, name: str, fault: Fault, contents: Contents, limit: int, with_data: bool = True) -> None:
    """Sets `fault.path`. Where the disk fills up, whatever part was written is removed."""
    folder = new_folder(parent, name)
    try:
        _fill(folder, fault, contents, limit, with_data)
    except OSError:
        fault.path, fault.has_repro = None, False
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _fill(folder: Path, fault: Fault, contents: Contents, limit: int, with_data: bool) -> None:
    manifest = Manifest(contents.environment, no_call="no op is at fault, or none is known", synthetic=not with_data)
    if contents.call is not None:
        try:
            limit -= _add_call(folder, manifest, contents, limit)
            manifest.no_call, fault.has_repro = None, True
        except NotPortable as reason:
            manifest.no_call = str(reason)
            fault.notes.append(say("note.no_repro", reason=reason.args[0]))
    batch: Dict[str, np.ndarray] = {}
    for name, array in contents.batch.items() if with_data else ():
        if _size(batch) + array.data.nbytes <= limit:
            manifest.batch[name] = Stored(name if name.isidentifier() else f"{len(batch)}", array.dtype)
            batch[manifest.batch[name].key] = array.data
    if batch:
        write_archive(folder / "batch.npz", batch.items())
    fault.path = str(folder)
    _write_text(folder / "bundle.json", plain.dumps("bundle", BUNDLE_VERSION, manifest))
    write_report(fault, with_data)


def samples_for_a_file(fault: Fault, with_data: bool) -> List[Sample]:
    """Without data, a file gets their positions in the batch, and no index, name or id."""
    return fault.samples if with_data else [Sample(sample.position) for sample in fault.samples]


def plain_report(fault: Fault) -> Dict[str, Any]:
    """With the table that lets another process say its sentences in another language."""
    return {**fault.to_dict(), table.KEY: table.table_of(fault)}


def write_report(fault: Fault, with_data: bool = True) -> None:
    """Replaces the bundle's report in one move, so that a kill leaves the old one or the new."""
    assert fault.path is not None
    draft = Path(fault.path, f"{REPORT}.part")
    fault = dataclasses.replace(fault, samples=samples_for_a_file(fault, with_data))
    _write_text(draft, plain.dumps("report", REPORT_VERSION, plain_report(fault)))
    draft.replace(draft.with_name(REPORT))


def read_report(folder: Path) -> Fault:
    fault = plain.loads("report", REPORT_VERSION, Fault, plain.read_bytes(folder / REPORT))
    return dataclasses.replace(fault, path=str(folder))


class Bundle(NamedTuple):
    fault: Fault
    manifest: Manifest
    call: Optional[OpCall]
    target: Target


def read_bundle(folder: Path) -> Bundle:
    if not (folder / "bundle.json").is_file():
        raise UnreadableFile("not a nanwatch bundle: it holds no bundle.json")
    manifest = plain.loads("bundle", BUNDLE_VERSION, Manifest, plain.read_bytes(folder / "bundle.json"))
    call, target = None, Target(manifest.backward, manifest.index)
    if manifest.call is not None:
        with open_archive(folder / "data.npz") as archive:
            call = load_call(manifest.call, archive.array)
            target.mask = archive.array(manifest.mask).data.astype(bool) if manifest.mask else None
    return Bundle(read_report(folder), manifest, call, target)

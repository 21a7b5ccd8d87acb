"""Writes and reads a bundle: the folder with a fault's report, and with all that is needed to run its op elsewhere."""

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
from ..fault import Fault, FaultTensors, Sample, summarise
from ..messages import say, table
from .archive import Stored, StoredCall, load_call, open_archive, store_call, write_archive
from .folder import create_private, new_folder

REPORT_VERSION = 3
BUNDLE_VERSION = 3

# The files of a bundle.
REPORT = "report.json"
_MANIFEST = "bundle.json"
_CALL_DATA = "data.npz"
_BATCH_DATA = "batch.npz"
_OUTPUT_DATA = "output.npz"
_SCRIPT = "repro.py"

_MIB = 1 << 20


@dataclass
class Manifest:
    """Lists what a bundle holds. It is saved as `bundle.json`."""

    environment: Dict[str, str] = field(default_factory=dict)
    call: Optional[StoredCall] = None
    no_call: Optional[str] = None  # why there is none
    # The fields of the call's `Target`.
    backward: bool = False
    index: int = 0
    mask: Optional[Stored] = None
    synthetic: bool = False  # the inputs are random numbers in the real ones' ranges
    batch: Dict[str, Stored] = field(default_factory=dict)
    output: Optional[Stored] = None


class Contents(NamedTuple):
    """Holds what is to be written into a bundle, besides the report."""

    call: Optional[OpCall]
    target: Optional[Target]
    output: Optional[Array]
    batch: Mapping[str, Array]
    environment: Dict[str, str]
    script: Callable[[], str]  # returns the source of repro.py


class Bundle(NamedTuple):
    """Holds a bundle that was read from its folder."""

    fault: Fault
    manifest: Manifest
    call: Optional[OpCall]
    target: Target


def write_bundle(parent: Path, name: str, fault: Fault, contents: Contents, limit: int, with_data: bool = True) -> None:
    """Write a bundle into a new folder, and set `fault.path` and `fault.has_repro`.

    Its arrays take at most `limit` bytes. Unless `with_data`, it holds none of the user's data. If a write fails, as on
    a full disk, the folder is removed again.
    """
    folder = new_folder(parent, name)
    try:
        _write_files(folder, fault, contents, limit, with_data)
    except OSError:
        fault.path = None
        fault.has_repro = False
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_files(folder: Path, fault: Fault, contents: Contents, limit: int, with_data: bool) -> None:
    manifest = Manifest(contents.environment, synthetic=not with_data)
    bytes_left = limit
    if contents.call is None:
        manifest.no_call = "no op is at fault, or none is known"
    else:
        try:
            bytes_left -= _write_call(folder, manifest, contents, limit)
            fault.has_repro = True
        except NotPortable as reason:
            manifest.no_call = str(reason)
            fault.notes.append(say("note.no_repro", reason=reason.args[0]))
    if with_data:
        manifest.batch = _write_arrays(folder / _BATCH_DATA, contents.batch, bytes_left)
        bytes_left -= sum(contents.batch[name].data.nbytes for name in manifest.batch)
    if with_data and contents.output is not None:
        written = _write_arrays(folder / _OUTPUT_DATA, {"output": contents.output}, bytes_left)
        manifest.output = written.get("output")
    fault.path = str(folder)
    _write_text(folder / _MANIFEST, plain.dumps("bundle", BUNDLE_VERSION, manifest))
    write_report(fault, with_data)


def _write_call(folder: Path, manifest: Manifest, contents: Contents, limit: int) -> int:
    """Write the op's arrays and its script, and enter them in the manifest. Return the bytes that the arrays take.

    If the op cannot be saved, this raises NotPortable before it has written anything.
    """
    call = contents.call
    target = contents.target
    assert call is not None and target is not None
    arrays: Dict[str, np.ndarray] = {}

    def store(key: str, array: Array) -> Stored:
        if manifest.synthetic:
            arrays[key] = _synthetic_copy(array).data
        else:
            arrays[key] = array.data
        return Stored(key, array.dtype)

    if manifest.synthetic and leaves([call.args, call.kwargs], np.ndarray):
        raise NotPortable(say("no_repro.data"))
    stored_call = store_call(call, store)
    mask = None
    if target.mask is not None and not manifest.synthetic:
        mask = store("mask", Array(np.asarray(target.mask), "bool"))
    size = _total_bytes(arrays)
    if size > limit:
        raise NotPortable(say("no_repro.size", size=size / _MIB))
    script = contents.script()

    write_archive(folder / _CALL_DATA, arrays.items())
    _write_text(folder / _SCRIPT, script)
    manifest.call = stored_call
    manifest.backward = target.backward
    manifest.index = target.index
    manifest.mask = mask
    return size


def _synthetic_copy(array: Array) -> Array:
    """Return random values in the array's range.

    Its extremes and its kinds of non-finite value are among them, because those decide most faults.
    """
    summary = summarise(array)
    low = summary.min or 0.0
    high = summary.max or 0.0
    shares = np.random.RandomState(0).uniform(size=array.data.size)
    values = low * (1 - shares) + high * shares

    # The most important come first, in case the array is too small for all of them.
    special = []
    if summary.neginf:
        special.append(-np.inf)
    if summary.posinf:
        special.append(np.inf)
    if summary.nan:
        special.append(np.nan)
    nearest_to_zero = np.clip(summary.abs_min or 0.0, low, high)
    special += [nearest_to_zero, high, low]
    values[: len(special)] = special[: values.size]

    if not array.is_float:
        values = values.round()
    return Array(values.reshape(array.data.shape), "float64").astype(array.dtype)


def _write_arrays(path: Path, named: Mapping[str, Array], limit: int) -> Dict[str, Stored]:
    """Write those of the arrays that fit into `limit` bytes, and return where each of them is."""
    stored = {}
    arrays: Dict[str, np.ndarray] = {}
    for name, array in named.items():
        if _total_bytes(arrays) + array.data.nbytes > limit:
            continue
        key = name
        if not name.isidentifier():
            key = str(len(arrays))
        stored[name] = Stored(key, array.dtype)
        arrays[key] = array.data
    if arrays:
        write_archive(path, arrays.items())
    return stored


def _total_bytes(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _write_text(path: Path, text: str) -> None:
    with create_private(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def samples_for_a_file(fault: Fault, with_data: bool) -> List[Sample]:
    """Return the samples as a file may hold them. Unless `with_data`, each has only its position in the batch."""
    if with_data:
        return fault.samples
    return [Sample(sample.position) for sample in fault.samples]


def plain_report(fault: Fault) -> Dict[str, Any]:
    """Return a fault as data for JSON, with the table that lets another process translate its sentences."""
    return {**fault.to_dict(), table.KEY: table.table_of(fault)}


def write_report(fault: Fault, with_data: bool = True) -> None:
    """Write the report into the fault's bundle. It replaces the old one by a rename, so a kill leaves one of them."""
    assert fault.path is not None
    partial_file = Path(fault.path, f"{REPORT}.part")
    saved_fault = dataclasses.replace(fault, samples=samples_for_a_file(fault, with_data))
    _write_text(partial_file, plain.dumps("report", REPORT_VERSION, plain_report(saved_fault)))
    partial_file.replace(Path(fault.path, REPORT))


def read_report(folder: Path) -> Fault:
    """Read a bundle's fault. Its `path` is where the bundle is now."""
    fault = plain.loads("report", REPORT_VERSION, Fault, plain.read_bytes(folder / REPORT))
    return dataclasses.replace(fault, path=str(folder))


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / _MANIFEST).is_file():
        raise UnreadableFile(f"not a nanwatch bundle: it holds no {_MANIFEST}")
    return plain.loads("bundle", BUNDLE_VERSION, Manifest, plain.read_bytes(folder / _MANIFEST))


def read_bundle(folder: Path) -> Bundle:
    """Read a bundle's fault and op, without its batch. Its script is never run."""
    manifest = _read_manifest(folder)
    call = None
    mask = None
    if manifest.call is not None:
        with open_archive(folder / _CALL_DATA) as archive:
            call = load_call(manifest.call, archive.array)
            if manifest.mask is not None:
                mask = archive.array(manifest.mask).data.astype(bool)
    target = Target(manifest.backward, manifest.index, mask)
    return Bundle(read_report(folder), manifest, call, target)


def read_tensors(folder: Path) -> FaultTensors:
    """Read all the arrays of a bundle. Raise UnreadableFile if they are only random stand-ins for the real ones."""
    if not folder.is_dir():
        raise UnreadableFile(f"{folder}: this bundle no longer exists")
    manifest = _read_manifest(folder)
    if manifest.synthetic:
        raise UnreadableFile(f"{folder}: this bundle holds none of the real values, because of bundle_data=False")
    inputs = []
    upstream = []
    if manifest.call is not None:
        inputs = _read_arrays(folder / _CALL_DATA, [stored for stored in manifest.call.inputs if stored is not None])
        upstream = _read_arrays(folder / _CALL_DATA, list(manifest.call.seeds.values()))
    output = None
    if manifest.output is not None:
        (output,) = _read_arrays(folder / _OUTPUT_DATA, [manifest.output])
    batch = _read_arrays(folder / _BATCH_DATA, list(manifest.batch.values()))
    return FaultTensors(inputs, output, upstream, dict(zip(manifest.batch, batch)))


def _read_arrays(path: Path, references: List[Stored]) -> List[np.ndarray]:
    if not references:
        return []
    with open_archive(path) as archive:
        return [archive.array(stored).data for stored in references]

"""Arrays and op calls in a zip of .npy files. No pickle is ever written or read."""

# The dataclasses' annotations are evaluated when a file is read, so they keep to what Python 3.8 can evaluate.
import contextlib
import io
import math
import tokenize
import warnings
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, List, Mapping, Optional, Tuple

import numpy as np

from ..core.arrays import Array
from ..core.calls import NotPortable, OpCall, decode, encode
from ..errors import UnreadableFile
from ..messages import say
from .folder import create_private

MAX_BYTES = 16 << 30
_MAX_RATIO = 200  # nanwatch does not compress, but a user may have; far more than this is a bomb
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, ValueError, SyntaxError, TypeError)


@dataclass
class Stored:
    key: str
    dtype: str


@dataclass
class StoredCall:
    name: str
    owner: str
    attribute: str
    args: Any
    kwargs: Dict[str, Any]
    inputs: List[Optional[Stored]]
    needs_gradient: List[bool]
    seeds: Dict[str, Stored] = field(default_factory=dict)
    compute_dtype: Optional[str] = None
    order: int = 1


def store_call(call: OpCall, store: Callable[[str, Array], Stored]) -> StoredCall:
    if call.owner == "python":
        raise NotPortable(say("no_repro.python", op=call.name))
    args, kwargs = encode(tuple(call.args)), {key: encode(value) for key, value in call.kwargs.items()}
    inputs = [None if array is None else store(f"input{index}", array) for index, array in enumerate(call.inputs)]
    seeds = {str(index): store(f"seed{index}", seed) for index, seed in call.seeds.items()}
    where = (call.name, call.owner, call.attribute)
    return StoredCall(*where, args, kwargs, inputs, call.needs_gradient, seeds, call.compute_dtype, call.order)


def load_call(stored: StoredCall, load: Callable[[Stored], Array]) -> OpCall:
    count = len(stored.inputs)
    args = decode(stored.args, count)
    sound = isinstance(args, tuple) and len(stored.needs_gradient) == count and stored.owner != "python"
    numbered = all(key.isascii() and key.isdigit() and len(key) < 9 for key in stored.seeds)
    if not (
        sound
        and numbered
        and 1 <= stored.order <= 8
        and stored.compute_dtype in (None, "float16", "bfloat16", "float32")
    ):
        raise UnreadableFile("the op's description is damaged")
    return OpCall(
        stored.name,
        stored.owner,
        stored.attribute,
        args,
        {key: decode(value, count) for key, value in stored.kwargs.items()},
        [None if item is None else load(item) for item in stored.inputs],
        stored.needs_gradient,
        {int(index): load(item) for index, item in stored.seeds.items()},
        stored.compute_dtype,
        order=stored.order,
    )


def write_archive(
    path: Path, arrays: Iterable[Tuple[str, np.ndarray]], texts: Optional[Mapping[str, str]] = None
) -> None:
    """`numpy.load` opens the result."""
    with create_private(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, text in (texts or {}).items():
            archive.writestr(name, text)
        for key, array in arrays:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def read(self, name: str) -> bytes:
        try:
            return self._archive.read(name)
        except KeyError:
            raise UnreadableFile(f"{name} is missing from it") from None
        except (*_DAMAGE, NotImplementedError, RuntimeError):
            raise UnreadableFile(f"its {name} is damaged") from None

    def array(self, stored: Stored) -> Array:
        content = self.read(f"{stored.key}.npy")
        try:
            stream = io.BytesIO(content)
            major, _ = np.lib.format.read_magic(stream)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
                shape, fortran, dtype = header(stream)
            if dtype.kind not in "biufc" or dtype.name != ("float32" if stored.dtype == "bfloat16" else stored.dtype):
                raise ValueError(dtype)
            data = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
            return Array(data.reshape(shape, order="F" if fortran else "C"), stored.dtype)
        except (*_DAMAGE, OverflowError):
            raise UnreadableFile(f"{stored.key} is not the plain array of numbers that it should be") from None


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    if not path.is_file():
        raise UnreadableFile(f"{path.name}: no such file")
    try:
        archive = zipfile.ZipFile(path)
    except (*_DAMAGE, NotImplementedError):
        raise UnreadableFile(f"{path.name} is truncated, or is not one of nanwatch's files") from None
    with archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > min(MAX_BYTES, _MAX_RATIO * path.stat().st_size + (1 << 20)):
            raise UnreadableFile(f"{path.name} would unpack to {unpacked >> 20} MiB, which is too large")
        yield Archive(archive)

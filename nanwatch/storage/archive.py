"""Stores arrays and op calls in a zip of .npy files. No pickle is ever written or read."""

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

# Limits on what an archive may unpack to. nanwatch does not compress, but a user may have. Far more is a zip bomb.
_MAX_BYTES = 16 << 30
_MAX_COMPRESSION_RATIO = 200
_BYTES_ALWAYS_ALLOWED = 1 << 20

_MAX_DERIVATIVE_ORDER = 8
_MAX_INDEX_DIGITS = 8
_COMPUTE_DTYPES = (None, "float16", "bfloat16", "float32")
_NUMERIC_KINDS = "biufc"  # NumPy's letters for bool, int, unsigned, float and complex

# What zipfile and NumPy raise for a damaged file.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    ValueError,
    SyntaxError,
    TypeError,
)


@dataclass
class Stored:
    """Refers to the array `<key>.npy` of an archive. `dtype` is Paddle's: a bfloat16 array is stored as float32."""

    key: str
    dtype: str


@dataclass
class StoredCall:
    """Holds an `OpCall` in a form that fits into JSON. Its arrays are in an archive."""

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
    """Convert a call for saving, or raise NotPortable. `store` is given each of its arrays, with a key for it."""
    if call.owner == "python":
        raise NotPortable(say("no_repro.python", op=call.name))
    args = encode(tuple(call.args))
    kwargs = {key: encode(value) for key, value in call.kwargs.items()}
    inputs: List[Optional[Stored]] = []
    for index, array in enumerate(call.inputs):
        if array is None:
            inputs.append(None)
        else:
            inputs.append(store(f"input{index}", array))
    seeds = {str(index): store(f"seed{index}", seed) for index, seed in call.seeds.items()}
    return StoredCall(
        name=call.name,
        owner=call.owner,
        attribute=call.attribute,
        args=args,
        kwargs=kwargs,
        inputs=inputs,
        needs_gradient=call.needs_gradient,
        seeds=seeds,
        compute_dtype=call.compute_dtype,
        order=call.order,
    )


def load_call(stored: StoredCall, load: Callable[[Stored], Array]) -> OpCall:
    """Rebuild a call that `store_call` converted, or raise UnreadableFile. `load` reads one of its arrays."""
    input_count = len(stored.inputs)
    args = decode(stored.args, input_count)
    if not isinstance(args, tuple) or not _is_valid(stored):
        raise UnreadableFile("the op's description is damaged")
    kwargs = {key: decode(value, input_count) for key, value in stored.kwargs.items()}
    inputs: List[Optional[Array]] = []
    for reference in stored.inputs:
        if reference is None:
            inputs.append(None)
        else:
            inputs.append(load(reference))
    seeds = {int(index): load(reference) for index, reference in stored.seeds.items()}
    return OpCall(
        stored.name,
        stored.owner,
        stored.attribute,
        args,
        kwargs,
        inputs,
        stored.needs_gradient,
        seeds,
        stored.compute_dtype,
        order=stored.order,
    )


def _is_valid(stored: StoredCall) -> bool:
    """Tell whether `store_call` could have written these fields."""
    return (
        stored.owner != "python"
        and len(stored.needs_gradient) == len(stored.inputs)
        and all(_is_index(key) for key in stored.seeds)
        and 1 <= stored.order <= _MAX_DERIVATIVE_ORDER
        and stored.compute_dtype in _COMPUTE_DTYPES
    )


def _is_index(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_INDEX_DIGITS


def write_archive(
    path: Path, arrays: Iterable[Tuple[str, np.ndarray]], texts: Optional[Mapping[str, str]] = None
) -> None:
    """Write a new archive of named arrays, and of named text files. `numpy.load` can open it."""
    with create_private(path) as file, zipfile.ZipFile(file, "w") as archive:
        if texts is not None:
            for name, text in texts.items():
                archive.writestr(name, text)
        for key, array in arrays:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class Archive:
    """Reads the members of an open archive. Any damage becomes an UnreadableFile."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def read(self, name: str) -> bytes:
        """Return the content of one member."""
        try:
            return self._archive.read(name)
        except KeyError:
            raise UnreadableFile(f"{name} is missing from it") from None
        except (*_DAMAGE_ERRORS, NotImplementedError, RuntimeError):
            raise UnreadableFile(f"its {name} is damaged") from None

    def array(self, stored: Stored) -> Array:
        """Return one array. It must hold numbers of the type that `stored` names."""
        content = self.read(f"{stored.key}.npy")
        try:
            return _parse_array(content, stored.dtype)
        except (*_DAMAGE_ERRORS, OverflowError):
            raise UnreadableFile(f"{stored.key} is not the plain array of numbers that it should be") from None


def _parse_array(content: bytes, paddle_dtype: str) -> Array:
    """Parse a .npy file. Unlike `numpy.load`, this never allocates the size that a damaged header claims."""
    stream = io.BytesIO(content)
    shape, is_fortran, dtype = _read_header(stream)
    expected_dtype = paddle_dtype
    if paddle_dtype == "bfloat16":
        expected_dtype = "float32"
    if dtype.kind not in _NUMERIC_KINDS or dtype.name != expected_dtype:
        raise ValueError(dtype)
    values = np.frombuffer(content, dtype, count=math.prod(shape), offset=stream.tell())
    if is_fortran:
        return Array(values.reshape(shape, order="F"), paddle_dtype)
    return Array(values.reshape(shape), paddle_dtype)


def _read_header(stream: io.BytesIO) -> Tuple[Tuple[int, ...], bool, np.dtype]:
    """Return the shape of a .npy file, whether it is in Fortran order, and its type."""
    major_version, _ = np.lib.format.read_magic(stream)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the header is a Python literal, and a damaged one can make the parser warn
        if major_version == 1:
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open an archive for reading. Raise UnreadableFile if it is missing, damaged or too large."""
    if not path.is_file():
        raise UnreadableFile(f"{path.name}: no such file")
    try:
        archive = zipfile.ZipFile(path)
    except (*_DAMAGE_ERRORS, NotImplementedError):
        raise UnreadableFile(f"{path.name} is truncated, or is not one of nanwatch's files") from None
    with archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        plausible_bytes = _MAX_COMPRESSION_RATIO * path.stat().st_size + _BYTES_ALWAYS_ALLOWED
        if unpacked_bytes > min(plausible_bytes, _MAX_BYTES):
            raise UnreadableFile(f"{path.name} would unpack to {unpacked_bytes >> 20} MiB, which is too large")
        yield Archive(archive)

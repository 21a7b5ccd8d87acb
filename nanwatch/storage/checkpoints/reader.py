"""Tells a checkpoint file's format by its content, and reads the two formats that are not pickles."""

from __future__ import annotations

import contextlib
import io
import math
import pickle
import re
import struct
from pathlib import Path
from typing import Iterator

from ...core.plain import parse_json
from ...errors import UnreadableFile
from . import pickles
from .stored import TYPES, BoundedFile, StoredTensor

SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdiparams", ".distcp", ".safetensors")
_SAFETENSOR_TYPES = {
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "C128": "complex128",
    "BF16": "bfloat16",
    "U16": "bfloat16",  # what the toolkits write for it
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
_SAFETENSOR_INTEGER = re.compile(r"BOOL|[IU]\d+")
_SAFETENSOR_LENGTH_BYTES = 8  # the file begins with the length of its header

# By their numbers in Paddle's framework.proto: the floating types, and the widths of the others.
_PROTO_TYPES = {
    4: "float16",
    5: "float32",
    6: "float64",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
}
_PROTO_WIDTHS = {
    0: 1,  # bool
    1: 2,  # int16
    2: 4,  # int32
    3: 8,  # int64
    20: 1,  # uint8
    21: 1,  # int8
}

_START_BYTES = 32  # enough to tell the formats apart
_JIT_VERSION = bytes(4)  # what `jit.save` writes first: the number 0


def is_checkpoint_file(path: Path) -> bool:
    """Tell whether a file is worth scanning: by its suffix, or because it begins as safetensors do."""
    if path.name.startswith("._"):  # macOS leaves such a file of its own beside each that it copies
        return False
    if path.suffix.lower() in SUFFIXES:
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _is_safetensors(file.read(_START_BYTES))
    return False


def _is_safetensors(start: bytes) -> bool:
    """Tell whether the bytes are a 64-bit length below 4 GiB, and then the start of a JSON object."""
    return start[4:9] == b"\0\0\0\0{" and start[9:10] in (b'"', b"}", b" ", b"\n")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BoundedFile]:
    """Open a file for reading. Whatever goes wrong inside the block becomes an UnreadableFile."""
    try:
        if not path.is_file():
            raise UnreadableFile("no such file")
        with BoundedFile(io.FileIO(path)) as file:
            yield file
    except UnreadableFile:
        raise
    except EOFError:
        raise UnreadableFile("it is truncated") from None
    except MemoryError:
        raise UnreadableFile("it is too large for this machine's memory") from None
    except OSError as error:
        raise UnreadableFile(error.strerror or "it is damaged") from None
    except Exception:  # a damaged pickle can fail in any way at all
        raise UnreadableFile("it is truncated or damaged") from None


def tensors_in(file: BoundedFile) -> Iterator[StoredTensor]:
    """Iterate over those tensors of a file whose type may hold NaN."""
    start = file.peek(_START_BYTES)[:_START_BYTES]
    if not start:
        raise UnreadableFile("it is empty")
    if _is_safetensors(start):
        return _safetensors_tensors(file)
    if start.startswith(pickle.PROTO):
        return pickles.tensors_in(file)
    is_all_zeros = not any(start)
    if start.startswith(_JIT_VERSION) and not is_all_zeros:
        return _jit_tensors(file)
    raise UnreadableFile("not a checkpoint that Paddle wrote")


def _safetensors_tensors(file: BoundedFile) -> Iterator[StoredTensor]:
    """Read safetensors: the length of a header, that header in JSON, and then the data that it describes."""
    header_bytes = int.from_bytes(file.read(_SAFETENSOR_LENGTH_BYTES), "little")
    header = parse_json(file.read(header_bytes))
    header.pop("__metadata__", None)
    data_offset = _SAFETENSOR_LENGTH_BYTES + header_bytes
    for name, entry in header.items():
        type_tag = entry["dtype"]
        start, end = entry["data_offsets"]
        if data_offset + end > file.size:
            raise EOFError
        if type_tag not in _SAFETENSOR_TYPES and _SAFETENSOR_INTEGER.fullmatch(type_tag):
            continue
        dtype = _SAFETENSOR_TYPES.get(type_tag, type_tag)
        tensor = StoredTensor(name, dtype, entry["shape"], file.reader_from(data_offset + start))
        if dtype in TYPES and tensor.byte_count != end - start:
            raise ValueError(name)
        yield tensor


def _jit_tensors(file: BoundedFile) -> Iterator[StoredTensor]:
    """Read what `jit.save` writes: one tensor after another, each with a header and no name."""
    offset = 0
    number = 0
    while offset < file.size:
        file.seek(offset)
        proto_type, shape = _read_jit_header(file)
        data_offset = file.tell()
        tensor = None
        if proto_type in _PROTO_TYPES:
            tensor = StoredTensor(f"tensor {number}", _PROTO_TYPES[proto_type], shape, file.reader_from(data_offset))
            offset = data_offset + tensor.byte_count
        else:
            offset = data_offset + math.prod(shape) * _PROTO_WIDTHS[proto_type]
        if offset > file.size:
            raise EOFError
        number += 1
        if tensor is not None:
            yield tensor


def _read_jit_header(file: BoundedFile) -> tuple[int, list[int]]:
    """Read up to a tensor's data. Return the number of its type, and its shape."""
    _version, lod_levels = struct.unpack("<IQ", file.read(12))
    for _ in range(lod_levels):
        (level_bytes,) = struct.unpack("<Q", file.read(8))
        file.read(level_bytes)
    _version, description_bytes = struct.unpack("<II", file.read(8))
    # The description is a protobuf message, in which each value follows the tag of its field.
    tags_and_values = list(_varints(file.read(description_bytes)))
    values = tags_and_values[1::2]
    return values[0], values[1:]


def _varints(data: bytes) -> Iterator[int]:
    """Decode protobuf's integers. Each byte gives seven bits, the lowest first, and its top bit says "more"."""
    value = 0
    shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        is_last_byte = byte < 0x80
        if is_last_byte:
            yield value
            value = 0
            shift = 0

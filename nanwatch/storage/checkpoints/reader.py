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
    "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64", "C128": "complex128",
    "BF16": "bfloat16", "U16": "bfloat16",  # the toolkits write the second for it
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
# By their numbers in Paddle's framework.proto: the floating types, and the widths of the others.
_PROTO_TYPES = {
    4: "float16", 5: "float32", 6: "float64", 22: "bfloat16", 23: "complex64", 24: "complex128",
    32: "float8_e4m3fn", 33: "float8_e5m2",
}  # fmt: skip
_PROTO_WIDTHS = {0: 1, 1: 2, 2: 4, 3: 8, 20: 1, 21: 1}


def is_checkpoint_file(path: Path) -> bool:
    """macOS leaves a "._" file of its own beside each that it copies."""
    if path.name.startswith("._"):
        return False
    if path.suffix.lower() in SUFFIXES:
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _is_safetensors(file.read(10))
    return False


def _is_safetensors(start: bytes) -> bool:
    """The length of a JSON header, and then that header."""
    return start[4:9] == b"\0\0\0\0{" and start[9:10] in (b'"', b"}", b" ", b"\n")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BoundedFile]:
    """Whatever goes wrong while it is being read becomes an UnreadableFile."""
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
    start = file.peek(16)[:16]
    if not start:
        raise UnreadableFile("it is empty")
    if _is_safetensors(start):
        return _safetensors_tensors(file)
    if start[:1] == pickle.PROTO:
        return pickles.tensors_in(file)
    if start[:4] == bytes(4) and any(file.peek(32)[:32]):
        return _jit_tensors(file)
    raise UnreadableFile("not a checkpoint that Paddle wrote")


def _safetensors_tensors(file: BoundedFile) -> Iterator[StoredTensor]:
    size = int.from_bytes(file.read(8), "little")
    header = parse_json(file.read(size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        tag, (start, end) = entry["dtype"], entry["data_offsets"]
        if 8 + size + end > file.size:
            raise EOFError
        if tag in _SAFETENSOR_TYPES or not re.fullmatch(r"BOOL|[IU]\d+", tag):
            tensor = StoredTensor(
                name, _SAFETENSOR_TYPES.get(tag, tag), entry["shape"], file.reader_from(8 + size + start)
            )
            if tensor.dtype in TYPES and tensor.byte_count != end - start:
                raise ValueError(name)
            yield tensor


def _jit_tensors(file: BoundedFile) -> Iterator[StoredTensor]:
    """What `jit.save` writes: one tensor after another, with no names."""
    at = number = 0
    while at < file.size:
        file.seek(at)
        _, levels = struct.unpack("<IQ", file.read(12))
        for _ in range(levels):
            file.read(struct.unpack("<Q", file.read(8))[0])
        _, length = struct.unpack("<II", file.read(8))
        fields = list(_varints(file.read(length)))
        kind, shape = fields[1], fields[3::2]  # each value follows its field's tag
        tensor = StoredTensor(f"tensor {number}", _PROTO_TYPES.get(kind, ""), shape, file.reader_from(file.tell()))
        at = file.tell() + (tensor.byte_count if tensor.dtype else math.prod(shape) * _PROTO_WIDTHS[kind])
        if at > file.size:
            raise EOFError
        number += 1
        yield from [tensor] if tensor.dtype else ()


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0

"""Reads the tensors of a saved checkpoint without running anything that it names.

A checkpoint is a pickle, and a pickle is a program. Here its every name resolves to an inert stand-in, NumPy's too.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..arrays import Array, from_bfloat16
from ..errors import UnreadableFile
from ..plain import parse_json

SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".distcp", ".safetensors")
NAME_TABLE = "StructuredToParameterName@@"
_SAFETENSOR_TYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}


class _Built:
    """Stands in for a NumPy array or dtype: it only keeps what it is given."""

    def __init__(self, *args: Any) -> None:
        self.args = args
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _from_buffer(buffer: Any, dtype: Any, shape: Any, order: Any, *_: Any) -> _Built:
    array = _Built()
    array.state = (1, shape, dtype, order == "F", buffer)
    return array


def _stand_in(module: str, name: str) -> Any:
    """Each is made afresh, so that a pickle that sets attributes on one changes nothing lasting."""
    if re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module):
        if name in ("_reconstruct", "ndarray", "dtype", "scalar"):
            return lambda *args: _Built(*args)
        if name == "_frombuffer":
            return lambda *args: _from_buffer(*args)
    return {
        "collections.OrderedDict": lambda *args: OrderedDict(*args),
        "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
        "builtins.bytes": lambda: b"",
        "builtins.tuple": lambda items: tuple(items),
        "builtins.set": lambda items=(): list(items),
        "builtins.eval": lambda _, variables: variables["data"],  # how Paddle wraps a LoDTensor
    }.get(f"{module.replace('__builtin__', 'builtins')}.{name}")


class _BoundedFile(io.BufferedReader):
    """A length field that lies must not make us allocate what it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > 1 << 16 and size > os.fstat(self.fileno()).st_size - self.tell():
            raise EOFError
        return super().read(size)


class _Unpickler(pickle._Unpickler):  # the C one sizes its tables by numbers in the file
    dispatch = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        found = _stand_in(module, name)
        if found is None:
            raise UnreadableFile(f"it would run {module[:80]}.{name[:80]}, so it is not a plain checkpoint")
        return found

    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]


def _as_array(data: Any, code: str, shape: Any, fortran: bool = False) -> Array | None:
    """Paddle stores bfloat16 as uint16, and has no use for real uint16."""
    if not re.fullmatch(r"[<>]?(f2|f4|f8|c8|c16|u2)", code):
        return None
    values = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, code)
    if values.size != math.prod(shape):
        raise ValueError
    values = values.reshape(shape, order="F" if fortran else "C")
    return Array(from_bfloat16(values), "bfloat16") if code.endswith("u2") else Array(values, values.dtype.name)


def _walk(content: Any) -> Iterator[tuple[str, Array]]:
    pending, seen = [("", content)], set()
    while pending:
        name, node = pending.pop()
        if id(node) in seen:
            continue
        if isinstance(node, (_Built, dict, list, tuple)):
            seen.add(id(node))
        if isinstance(node, _Built) and isinstance(node.state, tuple) and len(node.state) == 5:
            _, shape, dtype, fortran, data = node.state
            array = _as_array(
                data, (">" if dtype.state and dtype.state[1] == ">" else "<") + dtype.args[0], shape, fortran
            )
            yield from [(name or "tensor", array)] if array else ()
        elif isinstance(node, tuple) and len(node) == 2 and isinstance(node[0], str):
            pending.append((name or node[0], node[1]))  # a tensor, saved with Paddle's own name for it
        elif isinstance(node, (dict, list, tuple)):
            items = list(node.items() if isinstance(node, dict) else enumerate(node))
            keys = (str(key)[:200] if isinstance(key, (str, int)) else "?" for key, _ in items)
            pending += [(f"{name[-400:]}/{key}" if name else key, item) for key, (_, item) in zip(keys, items)][::-1]


def _safetensors(file: _BoundedFile) -> Iterator[tuple[str, Array]]:
    size = int.from_bytes(file.read(8), "little")
    for name, entry in parse_json(file.read(size)).items():
        if entry.get("dtype") in _SAFETENSOR_TYPES:
            start, end = entry["data_offsets"]
            file.seek(8 + size + start)
            array = _as_array(file.read(max(end - start, 0)), _SAFETENSOR_TYPES[entry["dtype"]], entry["shape"])
            yield from [(name, array)] if array else ()


def read_checkpoint(path: Path) -> Iterator[tuple[str, Array, bool]]:
    """Each floating-point tensor's name and values, and whether it is known to be a buffer and not a weight."""
    try:
        if not path.is_file():
            raise UnreadableFile("no such file")
        with _BoundedFile(io.FileIO(path)) as file:
            if path.suffix == ".safetensors":
                yield from ((name, array, False) for name, array in _safetensors(file))
                return
            if file.peek(1)[:1] != pickle.PROTO:
                raise UnreadableFile("not a checkpoint that paddle.save wrote")
            content = _Unpickler(file, encoding="latin1").load()
        table = content.get(NAME_TABLE, {}) if isinstance(content, dict) else {}
        for name, array in _walk(content):
            yield (
                name,
                array,
                bool(re.match(r"generated_tensor|eager_tmp|_buffers_|_generated_var|$", str(table.get(name, "?")))),
            )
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

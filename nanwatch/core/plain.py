"""Dataclasses to and from strict JSON.

Files may be damaged or come from a stranger, so loading checks every field against its annotation.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UnreadableFile
from ..messages import table
from .json_values import to_plain

T = TypeVar("T")
MAX_JSON_BYTES = 64 << 20


def from_plain(kind: type[T], data: Any) -> T:
    return typing.cast(T, _convert(kind, data, kind.__name__))


@functools.lru_cache(maxsize=None)
def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _convert(kind: Any, data: Any, where: str) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin is typing.Union:
        return _convert(type(data) if type(data) in inner else inner[0], data, where)
    if origin is list and isinstance(data, list):
        return [_convert(inner[0], item, where) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _convert(inner[1], item, where) for key, item in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _build(kind, data, where)
    if type(data) is int and abs(data) >= 1 << 64:
        raise UnreadableFile(f"field {where} is out of range")
    if kind is float and (type(data) is int or data in ("nan", "inf", "-inf")):
        return float(data)
    if type(data) is kind or (kind is str and isinstance(data, str)):
        return data
    raise UnreadableFile(f"field {where} holds the wrong kind of value")


def _build(kind: Any, data: dict[str, Any], where: str) -> Any:
    known = {name: _convert(hint, data[name], name) for name, hint in _fields(kind).items() if name in data}
    try:
        return kind(**known)
    except TypeError:
        raise UnreadableFile(f"{where} lacks a required field") from None


def dumps(name: str, version: int, value: Any) -> str:
    return json.dumps({"format": f"nanwatch-{name}", "version": version, **to_plain(value)}, indent=1)


def check_version(name: str, found: Any, supported: int) -> None:
    if type(found) is not int or found < 1:
        raise UnreadableFile(f"the {name} has no valid version number")
    if found > supported:
        raise UnreadableFile(f"{name} format {found} is newer than this nanwatch reads ({supported}); upgrade nanwatch")


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UnreadableFile("not valid JSON: it is truncated or not nanwatch's") from None


def loads(name: str, version: int, kind: type[T], text: bytes) -> T:
    data = parse_json(text)
    if not isinstance(data, dict) or data.get("format") != f"nanwatch-{name}":
        raise UnreadableFile(f"not a nanwatch {name}")
    check_version(name, data.get("version"), version)
    return from_plain(kind, table.with_sentences(data))


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableFile("no such file")
        if path.stat().st_size > limit:
            raise UnreadableFile(f"larger than the {limit >> 20} MiB that such a file can be")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableFile(error.strerror or str(error)) from None

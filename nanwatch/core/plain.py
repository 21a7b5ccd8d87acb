"""Writes dataclasses as strict JSON, and reads them back.

A file may be damaged or come from someone else, so loading checks every field against its annotation.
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

_MIB = 1 << 20
MAX_JSON_BYTES = 64 * _MIB
_INTEGER_LIMIT = 1 << 64
_NON_FINITE_WORDS = ("nan", "inf", "-inf")


def dumps(name: str, version: int, value: Any) -> str:
    """Return the text of a file in the format called `name`, which holds the fields of `value`."""
    content = {"format": f"nanwatch-{name}", "version": version, **to_plain(value)}
    return json.dumps(content, indent=1)


def loads(name: str, version: int, kind: type[T], text: bytes) -> T:
    """Read what `dumps` wrote, as an instance of `kind`. `version` is the newest one that is accepted."""
    data = parse_json(text)
    if not isinstance(data, dict) or data.get("format") != f"nanwatch-{name}":
        raise UnreadableFile(f"not a nanwatch {name}")
    check_version(name, data.get("version"), version)
    return from_plain(kind, table.with_sentences(data))


def check_version(name: str, found: Any, supported: int) -> None:
    """Raise UnreadableFile unless `found` is a version number that this nanwatch can read."""
    if type(found) is not int or found < 1:
        raise UnreadableFile(f"the {name} has no valid version number")
    if found > supported:
        raise UnreadableFile(f"{name} format {found} is newer than this nanwatch reads ({supported}); upgrade nanwatch")


def parse_json(text: bytes) -> Any:
    """Parse JSON, or raise UnreadableFile."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UnreadableFile("not valid JSON: it is truncated or not nanwatch's") from None


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    """Read a file of at most `limit` bytes, or raise UnreadableFile."""
    try:
        if not path.is_file():
            raise UnreadableFile("no such file")
        if path.stat().st_size > limit:
            raise UnreadableFile(f"larger than the {limit // _MIB} MiB that such a file can be")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableFile(error.strerror or str(error)) from None


def from_plain(kind: type[T], data: Any) -> T:
    """Build an instance of `kind` from what `to_plain` gave. Raise UnreadableFile if the data does not fit it."""
    return typing.cast(T, _convert(kind, data, kind.__name__))


def _convert(kind: Any, data: Any, field_name: str) -> Any:
    """Return `data` as a value of the annotation `kind`."""
    if kind is Any:
        return data
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is typing.Union:
        if type(data) in arguments:
            return _convert(type(data), data, field_name)
        return _convert(arguments[0], data, field_name)
    if origin is list and isinstance(data, list):
        return [_convert(arguments[0], element, field_name) for element in data]
    if origin is dict and isinstance(data, dict):
        return {key: _convert(arguments[1], element, field_name) for key, element in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _build_dataclass(kind, data, field_name)
    return _convert_scalar(kind, data, field_name)


def _convert_scalar(kind: Any, data: Any, field_name: str) -> Any:
    if type(data) is int and abs(data) >= _INTEGER_LIMIT:
        raise UnreadableFile(f"field {field_name} is out of range")
    if kind is float and (type(data) is int or data in _NON_FINITE_WORDS):
        return float(data)
    if type(data) is kind:
        return data
    if kind is str and isinstance(data, str):  # a sentence, which is a subclass
        return data
    raise UnreadableFile(f"field {field_name} holds the wrong kind of value")


def _build_dataclass(kind: Any, data: dict[str, Any], field_name: str) -> Any:
    """Build a dataclass from the keys that it knows. Other keys are ignored."""
    values = {}
    for name, annotation in _annotations_of(kind).items():
        if name in data:
            values[name] = _convert(annotation, data[name], name)
    try:
        return kind(**values)
    except TypeError:
        raise UnreadableFile(f"{field_name} lacks a required field") from None


@functools.lru_cache(maxsize=None)
def _annotations_of(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)

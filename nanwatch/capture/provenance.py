"""Remembers where a weight or buffer got its value before training: a line that built or set it, or a loaded file."""

from __future__ import annotations

import enum
import os
import weakref
from typing import Any, Mapping, NamedTuple

from ..core.sites import Site, user_site
from ..framework.tensors import Tensor
from .clock import clock

_MAX_FILES = 8


class Way(enum.Enum):
    """Says how a tensor got its value."""

    BUILT = "built"
    SET = "set"
    LOADED = "loaded"


class Origin(NamedTuple):
    """Says how and where a tensor got its value."""

    way: Way
    site: Site | None
    file: str | None = None


class _LoadedFile(NamedTuple):
    """Remembers the tensors and arrays that were read from one file."""

    path: str
    values: dict[int, weakref.ref]  # by id

    def holds(self, value: Any) -> bool:
        ref = self.values.get(id(value))
        return ref is not None and ref() is value


class Provenance:
    """Keeps the origin of each tensor. It keeps no tensor and no loaded state alive."""

    def __init__(self) -> None:
        self.raw_write_at: int | None = None  # the time of the last write to raw memory
        self._origins: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}  # by the id of the tensor
        self._files: list[_LoadedFile] = []  # newest first

    def note(self, tensor: Tensor, way: Way, file: str | None = None) -> None:
        """Note that the user's current line has given the tensor its value."""
        key = id(tensor)
        origins = self._origins
        ref = weakref.ref(tensor, lambda _: origins.pop(key, None))
        origins[key] = (ref, Origin(way, user_site(), file))

    def note_raw_write(self) -> None:
        """Note a write to raw memory. It may have changed any tensor, so no origin is known any more."""
        self._origins.clear()
        self.raw_write_at = next(clock)

    def note_file(self, path: Any, values: list[Any]) -> None:
        """Note that these tensors and arrays have been read from `path`."""
        if not isinstance(path, (str, os.PathLike)):
            return
        absolute_path = os.path.abspath(os.fsdecode(path))
        refs = {id(value): weakref.ref(value) for value in values}
        self._files = [_LoadedFile(absolute_path, refs), *self._files[: _MAX_FILES - 1]]

    def note_load(self, targets: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
        """Note that each target has been set to the given value of the same name."""
        for name in targets.keys() & given.keys():
            self.note(targets[name], Way.LOADED, self._file_holding(given[name]))

    def _file_holding(self, value: Any) -> str | None:
        for file in self._files:
            if file.holds(value):
                return file.path
        return None

    def of(self, tensor: Tensor | None) -> Origin | None:
        """Return the tensor's origin, if that is known."""
        if id(tensor) not in self._origins:
            return None
        _, origin = self._origins[id(tensor)]
        return origin

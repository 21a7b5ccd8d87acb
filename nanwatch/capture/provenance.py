"""Where a weight or buffer got its value before training: a line that built or set it, or a file that was loaded."""

from __future__ import annotations

import enum
import os
import weakref
from typing import Any, Mapping, NamedTuple

from ..core.sites import Site, user_site
from ..framework.tensors import Tensor
from .tape import clock

_MAX_FILES = 8


class Way(enum.Enum):
    BUILT = "built"
    SET = "set"
    LOADED = "loaded"


class Origin(NamedTuple):
    way: Way
    site: Site | None
    file: str | None = None


class Provenance:
    """Holds no tensor and no loaded state alive."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self._files: list[tuple[str, dict[int, weakref.ref]]] = []
        self.raw_write_at: int | None = None  # the last, on the tape's clock

    def note(self, tensor: Tensor, way: Way, file: str | None = None) -> None:
        key, origins = id(tensor), self._origins
        origins[key] = (weakref.ref(tensor, lambda _: origins.pop(key, None)), Origin(way, user_site(), file))

    def note_raw_write(self) -> None:
        """It may have gone to any tensor."""
        self._origins.clear()
        self.raw_write_at = next(clock)

    def note_file(self, path: Any, values: list[Any]) -> None:
        """`values` are the tensors and arrays that were read from it."""
        if isinstance(path, (str, os.PathLike)):
            entry = (os.path.abspath(os.fsdecode(path)), {id(value): weakref.ref(value) for value in values})
            self._files = [entry, *self._files[: _MAX_FILES - 1]]

    def note_load(self, held: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
        for name in held.keys() & given.keys():
            value = given[name]
            files = (path for path, values in self._files if id(value) in values and values[id(value)]() is value)
            self.note(held[name], Way.LOADED, next(files, None))

    def of(self, tensor: Tensor | None) -> Origin | None:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else None

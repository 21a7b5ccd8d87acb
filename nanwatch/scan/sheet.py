"""The interface that the three scans share."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ..framework.tensors import copy_of, dense_part, name_of_dtype, overwrite, place_key
from .readings import BF16, F16, F32, F64, Readings

_KINDS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64, "complex64": F32, "complex128": F64}
_kinds_by_dtype: dict[Any, int | None] = {}


def kind_of(tensor: Any) -> int | None:
    """None for a type that cannot be non-finite."""
    dtype = tensor.dtype
    try:
        return _kinds_by_dtype[dtype]
    except KeyError:
        return _kinds_by_dtype.setdefault(dtype, _KINDS.get(name_of_dtype(dtype)))


def real_layout(tensor: Any, width: int) -> tuple[list[int], list[int]]:
    """Shape and strides in real numbers of `width` bytes: a complex tensor gains an axis of two."""
    shape, strides = list(tensor.shape), list(tensor.get_strides())
    if tensor.element_size() == width:
        return shape, strides
    return [*shape, 2], [*(2 * stride for stride in strides), 1]


class Sheet:
    """Scans for one device. Each tensor added takes the next slot; `read` returns them all and starts afresh.

    Tensors that live on another device are passed on to a sheet of their own.
    """

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet]) -> None:
        self.place = place
        self.kinds: list[int] = []
        self._make_sheet = make_sheet
        self._others: dict[str, tuple[Sheet, list[int]]] = {}
        self._requested = False

    def add(self, tensor: Any) -> None:
        """Take a slot for any tensor at all; one that holds no floating-point values reads as zero."""
        raise NotImplementedError

    def add_floats(self, tensors: Iterable[Any]) -> None:
        """The same for tensors known to be floating-point, which spares looking up most of their types."""
        for tensor in tensors:
            self.add(tensor)

    def add_behind(self, tensor: Any) -> None:
        """Add a tensor that cannot be non-finite unless the next one added is too."""
        self.add(tensor)

    def flush(self) -> None:
        """Scan whatever was put off, because its memory is about to change."""

    def request(self) -> None:
        """Start the transfer that `read` needs, without waiting for it."""
        self._requested = True

    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return True

    def read(self) -> Readings:
        if not self._requested:
            self.request()
        kinds, others = self.kinds, self._others
        try:
            peaks, scalars, bad = self._collect()
        finally:
            self.kinds, self._others, self._requested = [], {}, False
        for sheet, slots in others.values():
            theirs = sheet.read()
            sheet.close()
            peaks[slots], scalars[slots] = theirs.peaks, theirs.scalars
            bad.update({slots[slot]: counts for slot, counts in theirs.bad.items()})
            for slot, kind in zip(slots, theirs.kinds):
                kinds[slot] = kind
        return Readings(peaks, scalars, kinds, bad)

    def save(self, tensors: Sequence[Any]) -> Callable[[], None]:
        """Copy the tensors' values without waiting. Returns the function that puts them back."""
        copies = [copy_of(tensor) for tensor in tensors]

        def restore() -> None:
            for tensor, saved in zip(tensors, copies):
                if tensor.shape == saved.shape and tensor.dtype == saved.dtype:
                    overwrite(tensor, saved)

        return restore

    def close(self) -> None:
        """Give back what the sheet holds on the device."""

    def _collect(self) -> tuple[np.ndarray, np.ndarray, dict]:
        raise NotImplementedError

    def _divert(self, tensor: Any) -> None:
        """Handle a tensor that is not dense, not floating-point, empty, or not on this device."""
        dense = dense_part(tensor)
        if dense is None or kind_of(dense) is None or 0 in dense.shape:
            self.kinds.append(F32)
        elif place_key(dense) == self.place:
            self.add(dense)
        else:
            place = place_key(dense)
            if place not in self._others:
                self._others[place] = (self._make_sheet(dense), [])
            sheet, slots = self._others[place]
            sheet.add(dense)
            slots.append(len(self.kinds))
            self.kinds.append(F32)

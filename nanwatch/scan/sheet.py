"""The interface that the three scans share."""

from __future__ import annotations

import functools
import itertools
from math import prod
from typing import Any, Callable, Sequence

from ..framework.tensors import copy_of, dense_part, only_cpu_exists, overwrite, place_key
from .layout import Layout, kind_of, layout_of
from .readings import F32, Readings


class Sheet:
    """Scans for one device. Each tensor added takes the next slot; `read` returns them all and starts afresh.

    Small tensors are held and scanned together later, which is far cheaper than one at a time between other work.
    Tensors that live on another device are passed on to a sheet of their own.
    """

    hold_elements = 0
    reads_memory = True  # it works on addresses, and so can take a whole layout at once

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet]) -> None:
        self.place = place
        self._kinds: list[int] = []
        self._held: list[Any] = []
        self._held_elements = 0
        self._make_sheet = make_sheet
        self._others: dict[str, tuple[Sheet, list[int]]] = {}
        self._requested = False

    @property
    def slots(self) -> int:
        return len(self._kinds) + len(self._held)

    def add(self, tensor: Any) -> None:
        """Take a slot for any tensor at all; one that holds no floating-point values reads as zero."""
        self._held.append(tensor)
        self._held_elements += prod(tensor.shape)
        if self._held_elements > self.hold_elements:
            self.flush()

    def add_floats(self, tensors: Sequence[Any]) -> None:
        """The same for floating-point tensors that come again each step, as gradients do."""
        self.flush()
        self._scan(tensors, floats=True)

    def add_behind(self, tensor: Any) -> None:
        """Add a tensor that cannot be non-finite unless the next one added is too."""
        self.add(tensor)

    def flush(self) -> None:
        """Scan whatever was put off, because its memory is about to change."""
        if self._held:
            held, self._held, self._held_elements = self._held, [], 0
            self._scan(held)

    def surely_finite(self, tensors: Sequence[Any]) -> bool:
        """True if that can be told at once, with no slots and no wait."""
        return False

    def request(self) -> None:
        """Start the transfer that `read` needs, without waiting for it."""
        self.flush()
        self._requested = True

    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return True

    def read(self) -> Readings:
        if not self._requested:
            self.request()
        kinds, others = self._kinds, self._others
        try:
            peaks, scalars, bad = self._collect()
        finally:
            self._kinds, self._others, self._requested = [], {}, False
        for sheet, slots in others.values():
            theirs = sheet.read()
            sheet.close()
            bad.update({slots[slot]: counts for slot, counts in theirs.bad.items()})
            for slot, *reading in zip(slots, theirs.peaks, theirs.scalars, theirs.kinds):
                peaks[slot], scalars[slot], kinds[slot] = reading
        return Readings(peaks, scalars, kinds, bad)

    def save(self, tensors: Sequence[Any]) -> Callable[[], None]:
        """Copy the tensors' values without waiting. Returns the function that puts them back."""
        found = layout_of(tensors, self.place, floats=True) if self.reads_memory else None
        if found is None:
            return functools.partial(_overwrite_all, tensors, [copy_of(tensor) for tensor in tensors])
        sizes, place, copy_back = found[0].sizes, self.place, self._copy_out(*found)

        def restore() -> None:
            for tensor, offset, size in zip(tensors, itertools.accumulate(sizes, initial=0), sizes):
                usual = tensor.data_ptr() and tensor.is_contiguous() and place_key(tensor) == place
                if usual and prod(tensor.shape) * tensor.element_size() == size:
                    copy_back(tensor.data_ptr(), offset, size)

        return restore

    def close(self) -> None:
        """Give back what the sheet holds on the device."""

    def _scan(self, tensors: Sequence[Any], floats: bool = False) -> None:
        found = layout_of(tensors, self.place, floats) if self.reads_memory and len(tensors) > 2 else None
        if found is not None and found[0].all_float:
            self._scan_layout(*found)
            self._kinds += found[0].kinds
            return
        for tensor in tensors:
            is_here = tensor.data_ptr() and (only_cpu_exists() or place_key(tensor) == self.place)
            width = tensor.element_size() if is_here else 0
            kind = (
                None if not width else F32 if width == 4 and (floats or not tensor.stop_gradient) else kind_of(tensor)
            )
            size = width * prod(tensor.shape)
            if kind is None or not size:
                self._divert(tensor)
            else:
                self._kinds.append(self._scan_one(tensor, size, kind))

    def _scan_one(self, tensor: Any, size: int, kind: int) -> int:
        """Scan a dense tensor of `size` bytes into the next slot. Returns the kind to report for it."""
        raise NotImplementedError

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        raise NotImplementedError

    def _copy_out(self, layout: Layout, addresses: Sequence[int]) -> Callable[[int, int, int], None]:
        """Copy all into one buffer. Returns a function that copies (to address, from offset, bytes) back."""
        raise NotImplementedError

    def _collect(self) -> tuple[list, list, dict]:
        raise NotImplementedError

    def _divert(self, tensor: Any) -> None:
        """Handle a tensor that is not dense, not floating-point, empty, or not on this device."""
        dense = dense_part(tensor)
        if dense is None or kind_of(dense) is None or 0 in dense.shape:
            self._kinds.append(F32)
        elif place_key(dense) == self.place:
            self._scan([dense])
        else:
            place = place_key(dense)
            if place not in self._others:
                self._others[place] = (self._make_sheet(dense), [])
            sheet, slots = self._others[place]
            sheet.add(dense)
            sheet.flush()
            slots.append(len(self._kinds))
            self._kinds.append(F32)


def _overwrite_all(tensors: Sequence[Any], copies: Sequence[Any]) -> None:
    for tensor, saved in zip(tensors, copies):
        if tensor.shape == saved.shape and tensor.dtype == saved.dtype:
            overwrite(tensor, saved)

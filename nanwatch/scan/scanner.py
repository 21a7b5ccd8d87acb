"""The interface that the scans of all devices share."""

from __future__ import annotations

import functools
import itertools
from math import prod
from typing import Callable, Sequence

from ..core.arrays import F32, Counts
from ..framework.tensors import Tensor, address, copy_of, dense_part, only_cpu_exists, overwrite, place_key, size_of
from .layout import Layout, kind_of, layout_of, layout_to_copy
from .readings import Readings

Restore = Callable[[], None]

_MAX_GATHERED_BYTES = 64 << 20  # more is copied tensor by tensor, and not into one block


class Scanner:
    """Scans for one device. Each tensor added takes the next slot; `read` returns them all and starts afresh.

    Small tensors are held and scanned together later, which is far cheaper than one at a time between other work.
    Tensors that live on another device are passed on to a scanner of their own.
    """

    hold_elements = 0
    reads_memory = True  # it works on addresses, and so can take a whole layout at once

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner]) -> None:
        self.place = place
        self.pool: list[Scanner] | None = None  # where it goes when it is closed
        self._make_scanner = make_scanner
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._kinds: list[int] = []
        self._held: list[Tensor] = []
        self._held_elements = 0
        self._others: dict[str, tuple[Scanner, list[int]]] = {}
        self._is_requested = False

    def add(self, tensor: Tensor) -> None:
        """Take a slot for any tensor at all; one that holds no floating-point values reads as zero."""
        self._held.append(tensor)
        self._held_elements += prod(tensor.shape)
        if self._held_elements > self.hold_elements:
            self.flush()

    def add_behind(self, tensor: Tensor) -> None:
        """Like `add`, but its scan may wait for the next tensor's, and is left out if `vouch` makes it needless."""
        self.add(tensor)

    @property
    def waiting(self) -> Tensor | None:
        """The tensor whose scan `add_behind` has put off."""
        return None

    def vouch(self) -> None:
        """The waiting tensor cannot be non-finite unless the next one added is too."""

    def add_all(self, tensors: Sequence[Tensor]) -> None:
        """For tensors that come again each step."""
        self.flush()
        self._scan(tensors)

    def flush(self) -> None:
        """Scan whatever was put off, because its memory is about to change."""
        if self._held:
            held, self._held, self._held_elements = self._held, [], 0
            self._scan(held)

    def request(self, guard_from: int = 0) -> None:
        """Start the transfer that `read` needs. `flag` and `save_if_bad` go by the slots from `guard_from`."""
        self.flush()
        self._request(guard_from)
        self._is_requested = True
        for scanner, _ in self._others.values():
            scanner.request()

    def ready(self) -> bool:
        """Whether `read` would return without waiting."""
        return True

    def flag(self) -> Tensor | None:
        """One int64 on the device that is 0 if all the requested scans are clean. None where that saves no wait."""
        return None

    def read(self) -> Readings:
        if not self._is_requested:
            self.request()
        kinds, others = self._kinds, self._others
        try:
            peaks, scalars, bad = self._collect()
        finally:
            self._start_afresh()
        for scanner, slots in others.values():
            theirs = scanner.read()
            scanner.close()
            bad.update({slots[slot]: counts for slot, counts in theirs.bad.items()})
            for slot, peak, scalar, kind in zip(slots, theirs.peaks, theirs.scalars, theirs.kinds):
                peaks[slot], scalars[slot], kinds[slot] = peak, scalar, kind
        return Readings(peaks, scalars, kinds, bad)

    def save(self, tensors: Sequence[Tensor]) -> Restore:
        """Copy the tensors' values without waiting. Returns the function that puts them back."""
        layout = layout_to_copy(tensors, self.place) if self.reads_memory else None
        if layout is None or sum(layout.sizes) > _MAX_GATHERED_BYTES:
            return functools.partial(_overwrite_all, tensors, [copy_of(tensor) for tensor in tensors])
        sizes = layout.sizes
        copy_back = self._copy_out(layout, tensors)

        def restore() -> None:
            for tensor, offset, size in zip(tensors, itertools.accumulate(sizes, initial=0), sizes):
                if self._is_here(tensor) and tensor.is_contiguous() and size_of(tensor) == size:
                    copy_back(tensor.data_ptr(), offset, size)

        return restore

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scanner) -> Restore | None:
        """Like `save`, but copy only if these scans or the earlier ones found something. None if it cannot."""
        return self.save(tensors)

    def close(self) -> None:
        """Drop what has not been read, and leave the scanner for its next user."""
        if self._kinds or self._held:
            self._discard()
        self._start_afresh()
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.append(self)

    def _discard(self) -> None:
        for scanner, _ in self._others.values():
            scanner.close()

    def _scan(self, tensors: Sequence[Tensor]) -> None:
        found = layout_of(tensors, self.place) if self.reads_memory and len(tensors) > 2 else None
        if found is not None and found[0].all_float:
            self._scan_layout(*found)
            self._kinds += found[0].kinds
        else:
            for tensor in tensors:
                self._scan_alone(tensor)

    def _scan_alone(self, tensor: Tensor) -> None:
        """Any tensor at all, into the next slot."""
        dense = dense_part(tensor)
        kind = None if dense is None else kind_of(dense)
        if kind is None or 0 in dense.shape:
            self._kinds.append(F32)
        elif self._is_here(dense):
            self._scan_dense(dense, kind)
            self._kinds.append(kind)
        else:
            self._pass_on(dense)

    def _is_here(self, tensor: Tensor) -> bool:
        """Whether its address can be used. A distributed tensor has that of its shard, and the shape of the whole."""
        return bool(address(tensor)) and (only_cpu_exists() or place_key(tensor) == self.place)

    def _pass_on(self, tensor: Tensor) -> None:
        place = place_key(tensor)
        if place != self.place:
            if place not in self._others:
                self._others[place] = (self._make_scanner(tensor), [])
            scanner, slots = self._others[place]
            scanner.add_all([tensor])
            slots.append(len(self._kinds))
        self._kinds.append(F32)

    def _request(self, guard_from: int) -> None:
        pass

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        raise NotImplementedError

    def _scan_layout(self, layout: Layout, addresses: Sequence[int]) -> None:
        raise NotImplementedError

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> Callable[[int, int, int], None]:
        """Copy all into one buffer. Returns a function that copies (to address, from offset, bytes) back."""
        raise NotImplementedError

    def _collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        """The peaks, scalars and bad counts."""
        raise NotImplementedError


def _overwrite_all(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, saved in zip(tensors, copies):
        overwrite(tensor, saved)

"""Defines the interface that the scans of all devices share."""

from __future__ import annotations

import functools
from math import prod
from typing import Callable, Dict, List, NamedTuple, Sequence, Tuple

from ..core.arrays import F32, Counts
from ..framework.tensors import Tensor, address, copy_of, dense_part, only_cpu_exists, overwrite, place_key, size_of
from .layout import Layout, TypedLayout, kind_of, layout_to_copy, layout_to_scan
from .readings import Readings

Restore = Callable[[], None]
CopyBack = Callable[[int, int, int], None]  # takes the address to write to, an offset in the copy, and a size in bytes
Results = Tuple[List[float], List[float], Dict[int, Counts]]  # the peaks, scalars and bad counts of `Readings`

_MAX_GATHERED_BYTES = 64 << 20  # more than this is copied tensor by tensor, and not into one block
_FEWEST_FOR_A_LAYOUT = 3  # fewer tensors are scanned one at a time


class _OtherDevice(NamedTuple):
    """Holds the scanner of another device, and the indices here of the tensors that were passed on to it."""

    scanner: Scanner
    indices: list[int]


class Scanner:
    """Scans tensors on one device. Each tensor gets the next index, and `read` returns the results of all of them.

    Small tensors stay pending and are scanned together later, which is far cheaper than one at a time between other
    work. A tensor on another device is passed on to a scanner for that device.

    The compiled core's queue (native/queue.c) shares `_kinds`, `_pending` and `_pending_elements` with this class.
    """

    max_pending_elements = 0
    reads_memory = True  # it works on addresses, and so can scan a whole layout at once

    def __init__(self, place: str, make_scanner: Callable[[Tensor], Scanner]) -> None:
        self.place = place
        self._pool: list[Scanner] | None = None  # where it goes when it is closed; None while it is not lent out
        self._make_scanner = make_scanner
        self._reset()

    def _reset(self) -> None:
        """Forget all tensors and results, so that the next tensor gets index 0."""
        self._kinds: list[int] = []  # one for each index that has been given out
        self._pending: list[Tensor] = []
        self._pending_elements = 0
        self._others: dict[str, _OtherDevice] = {}  # by place
        self._is_requested = False

    def lend_from(self, pool: list[Scanner]) -> None:
        """Note that the scanner has a user now, and that `close` is to return it to the pool."""
        self._pool = pool

    def add(self, tensor: Tensor) -> None:
        """Queue the scan of any tensor. One that holds no floating-point values reads as zero."""
        self._pending.append(tensor)
        self._pending_elements += prod(tensor.shape)
        if self._pending_elements > self.max_pending_elements:
            self.flush()

    def add_deferred(self, tensor: Tensor) -> None:
        """Queue a scan that may wait until after the next tensor's. `cover_deferred` may then make it needless."""
        self.add(tensor)

    @property
    def deferred(self) -> Tensor | None:
        """Return the tensor whose scan `add_deferred` has put off, if there is one."""
        return None

    def cover_deferred(self) -> None:
        """Note that the deferred tensor cannot be non-finite unless the next tensor is non-finite too."""

    def add_all(self, tensors: Sequence[Tensor]) -> None:
        """Queue the scans of tensors that come again in each step, such as the gradients."""
        self.flush()
        self._scan(tensors)

    def flush(self) -> None:
        """Scan the tensors that are pending or deferred, because their memory is about to change."""
        if self._pending:
            tensors = self._pending
            self._pending = []
            self._pending_elements = 0
            self._scan(tensors)

    def request(self, flag_from: int = 0) -> None:
        """Start the transfer that `read` needs. `flag` and `save_if_bad` ignore the indices below `flag_from`."""
        self.flush()
        self._request(flag_from)
        self._is_requested = True
        for other in self._others.values():
            other.scanner.request()

    def ready(self) -> bool:
        """Return whether `read` would return without waiting."""
        return True

    def flag(self) -> Tensor | None:
        """Return one int64 on the device that is 0 if the requested scans are clean, or None if that saves no wait."""
        return None

    def read(self) -> Readings:
        """Wait for the results and return them. The next tensor then gets index 0 again."""
        if not self._is_requested:
            self.request()
        kinds = self._kinds
        others = self._others
        try:
            peaks, scalars, bad = self._collect()
        finally:
            self._reset()

        for other in others.values():
            theirs = other.scanner.read()
            other.scanner.close()
            for their_index, index in enumerate(other.indices):
                peaks[index] = theirs.peaks[their_index]
                scalars[index] = theirs.scalars[their_index]
                kinds[index] = theirs.kinds[their_index]
                if their_index in theirs.bad:
                    bad[index] = theirs.bad[their_index]
        return Readings(peaks, scalars, kinds, bad)

    def save(self, tensors: Sequence[Tensor]) -> Restore:
        """Copy the tensors' values without waiting, and return the function that puts them back."""
        layout = None
        if self.reads_memory:
            layout = layout_to_copy(tensors, self.place)
        if layout is None or sum(layout.sizes) > _MAX_GATHERED_BYTES:
            copies = [copy_of(tensor) for tensor in tensors]
            return functools.partial(_overwrite_all, tensors, copies)
        copy_back = self._copy_out(layout, tensors)
        return functools.partial(self._copy_all_back, tensors, layout.sizes, copy_back)

    def _copy_all_back(self, tensors: Sequence[Tensor], sizes: Sequence[int], copy_back: CopyBack) -> None:
        """Restore the tensors from one block, except those that have changed their size, strides or device."""
        offset = 0
        for tensor, size in zip(tensors, sizes):
            if self._is_here(tensor) and tensor.is_contiguous() and size_of(tensor) == size:
                copy_back(tensor.data_ptr(), offset, size)
            offset += size

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scanner) -> Restore | None:
        """Do as `save`, but a device may skip the copy if these scans and the earlier ones are clean.

        Return None if no copy can be made.
        """
        return self.save(tensors)

    def close(self) -> None:
        """Drop what has not been read, and leave the scanner for its next user."""
        if self._kinds or self._pending:
            self._discard()
        self._reset()
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.append(self)

    def _discard(self) -> None:
        """Give up the scans that have not been read."""
        for other in self._others.values():
            other.scanner.close()

    def _scan(self, tensors: Sequence[Tensor]) -> None:
        """Scan the tensors as one layout if that is possible, and else one at a time."""
        found = None
        if self.reads_memory and len(tensors) >= _FEWEST_FOR_A_LAYOUT:
            found = layout_to_scan(tensors, self.place)
        if found is not None:
            layout, addresses = found
            if layout.all_float:
                self._scan_layout(layout, addresses)
                self._kinds += layout.kinds
                return
        for tensor in tensors:
            self._scan_alone(tensor)

    def _scan_alone(self, tensor: Tensor) -> None:
        """Scan one tensor of any form, at the next index."""
        dense = dense_part(tensor)
        kind = None
        if dense is not None:
            kind = kind_of(dense)
        if kind is None or 0 in dense.shape:
            self._kinds.append(F32)
        elif self._is_here(dense):
            self._scan_dense(dense, kind)
            self._kinds.append(kind)
        else:
            self._pass_on(dense)

    def _is_here(self, tensor: Tensor) -> bool:
        """Return whether this scanner can read at the tensor's address.

        A distributed tensor does not qualify: it has the address of its shard, and the shape of the whole.
        """
        if not address(tensor):
            return False
        return only_cpu_exists() or place_key(tensor) == self.place

    def _pass_on(self, tensor: Tensor) -> None:
        """Give the tensor an index here, and have it scanned on its own device."""
        place = place_key(tensor)
        if place != self.place:
            if place not in self._others:
                self._others[place] = _OtherDevice(self._make_scanner(tensor), [])
            scanner, indices = self._others[place]
            scanner.add_all([tensor])
            indices.append(len(self._kinds))
        self._kinds.append(F32)

    # Each device implements the methods below.

    def _request(self, flag_from: int) -> None:
        """Start to bring the results to the host, if the device needs that."""

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        """Scan a dense floating-point tensor on this device, at index `len(self._kinds)`."""
        raise NotImplementedError

    def _scan_layout(self, layout: TypedLayout, addresses: Sequence[int]) -> None:
        """Scan all the tensors of a layout, from index `len(self._kinds)` on."""
        raise NotImplementedError

    def _copy_out(self, layout: Layout, tensors: Sequence[Tensor]) -> CopyBack:
        """Copy the tensors end to end into one block, and return the function that copies a part of it back."""
        raise NotImplementedError

    def _collect(self) -> Results:
        """Wait for this device's results and return them."""
        raise NotImplementedError


def _overwrite_all(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies):
        overwrite(tensor, copy)

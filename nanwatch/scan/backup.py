"""A copy of tensors that a GPU makes only if a step was bad, into memory that the step's activations have freed.

That memory is many blocks of unknown size, so the copy is cut into pieces. A piece that does not fit makes the
allocator grow, by less than one percent; the next step then tries pieces of half the size.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..framework import gpu
from ..framework.tensors import Tensor
from .launcher import Launcher
from .layout import Layout
from .scanner import Restore

_SMALLEST_PIECE, _PIECES_IN_THE_POOL = 1 << 20, 128
_ALIGNMENT = 256


class Cuts:
    """Where each part of each tensor goes, when all are laid end to end and cut into pieces of one size."""

    def __init__(self, sizes: Sequence[int], piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        lengths = np.array(sizes, np.int64)
        padded = lengths + -lengths % _ALIGNMENT
        firsts, self.total = np.cumsum(padded) - padded, int(padded.sum())
        piece_starts = np.arange(0, self.total, piece_bytes)
        self.piece_sizes = np.diff([*piece_starts, self.total]).tolist()
        starts = np.union1d(firsts, piece_starts)
        self._tensor = np.searchsorted(firsts, starts, "right") - 1
        self._in_tensor = starts - firsts[self._tensor]
        self._piece, self._in_piece = np.divmod(starts, piece_bytes)
        self._bytes = np.minimum(lengths[self._tensor] - self._in_tensor, piece_bytes - self._in_piece)

    def copies(self, tensors: Sequence[int], pieces: Sequence[int]) -> np.ndarray:
        """From their addresses: rows of the address in a tensor, the address in a piece, and bytes."""
        sources = np.array(tensors)[self._tensor] + self._in_tensor
        return np.column_stack([sources, np.array(pieces)[self._piece] + self._in_piece, self._bytes])


def back_up_if_bad(
    launchers: Sequence[Launcher], index: int, tensors: Sequence[Tensor], layout: Layout
) -> Restore | None:
    """Copy the tensors if any launcher's scans found something. None where that would raise the peak of memory."""
    if "backup" not in layout.plans:
        share = gpu.reserved(index) // _PIECES_IN_THE_POOL
        layout.plans["backup"] = Cuts(layout.sizes, max(_SMALLEST_PIECE, 1 << share.bit_length() >> 1))
    cuts = layout.plans["backup"]
    if cuts is None or not gpu.has_room_below_peak(cuts.total, index):
        return None
    pieces = gpu.allocate_from_pool(cuts.piece_sizes, index)
    if pieces is None:
        smaller = cuts.piece_bytes // 2
        layout.plans["backup"] = Cuts(layout.sizes, smaller) if smaller >= _SMALLEST_PIECE else None
        return None
    # Addresses are asked for after the last allocation, since any of those may move a tensor.
    copies = cuts.copies(_addresses(tensors), _addresses(pieces))
    for launcher in launchers:
        launcher.copy_if_bad(copies)

    def restore() -> None:
        """By the tensors' present addresses: a kernel that falls back to the CPU moves those that it updates."""
        for address, copy, size in cuts.copies(_addresses(tensors), _addresses(pieces)).tolist():
            launchers[0].copy(address, copy, size)
        pieces.clear()

    return restore


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))

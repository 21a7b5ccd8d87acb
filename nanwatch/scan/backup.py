"""Has a GPU copy tensors only if a step was bad, into the memory that the step's activations have freed.

That memory is many blocks of unknown size, so the copy is cut into pieces. A piece that does not fit makes the
allocator grow, by less than one percent. The next step then tries pieces of half the size.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..framework import gpu
from ..framework.tensors import Tensor
from .launcher import Launcher
from .layout import Layout
from .scanner import Restore

_SMALLEST_PIECE_BYTES = 1 << 20
_PIECES_IN_THE_POOL = 128  # a piece is at most this fraction of Paddle's pool
_ALIGNMENT = 256


class Cuts:
    """Says where each part of each tensor goes, when all are laid end to end and cut into pieces of one size."""

    def __init__(self, sizes: Sequence[int], piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        tensor_sizes = np.array(sizes, np.int64)
        padding = -tensor_sizes % _ALIGNMENT
        padded_sizes = tensor_sizes + padding
        self.total = int(padded_sizes.sum())
        tensor_starts = np.cumsum(padded_sizes) - padded_sizes
        piece_starts = np.arange(0, self.total, piece_bytes)
        self.piece_sizes = np.diff([*piece_starts, self.total]).tolist()

        # A part begins wherever a tensor or a piece begins. Each array below has one element for each part.
        part_starts = np.union1d(tensor_starts, piece_starts)
        self._tensor = np.searchsorted(tensor_starts, part_starts, "right") - 1
        self._offset_in_tensor = part_starts - tensor_starts[self._tensor]
        self._piece, self._offset_in_piece = np.divmod(part_starts, piece_bytes)
        rest_of_tensor = tensor_sizes[self._tensor] - self._offset_in_tensor
        rest_of_piece = piece_bytes - self._offset_in_piece
        self._part_sizes = np.minimum(rest_of_tensor, rest_of_piece)

    def copies(self, tensor_addresses: Sequence[int], piece_addresses: Sequence[int]) -> np.ndarray:
        """Return a row for each part: its address in a tensor, its address in a piece, and its size in bytes."""
        in_tensors = np.array(tensor_addresses)[self._tensor] + self._offset_in_tensor
        in_pieces = np.array(piece_addresses)[self._piece] + self._offset_in_piece
        return np.column_stack([in_tensors, in_pieces, self._part_sizes])


class _BackupPlan:
    """Remembers, from step to step, how finely the tensors of a layout must be cut."""

    def __init__(self, layout: Layout, device: int) -> None:
        self._sizes = layout.sizes
        share = gpu.reserved(device) // _PIECES_IN_THE_POOL
        power_of_two = (1 << share.bit_length()) // 2  # the largest that is not above the share
        piece_bytes = max(_SMALLEST_PIECE_BYTES, power_of_two)
        self.cuts: Cuts | None = Cuts(self._sizes, piece_bytes)  # None once even the smallest pieces did not fit

    def note_no_room(self, piece_bytes: int) -> None:
        """Use pieces of half that size from now on, or give up."""
        smaller = piece_bytes // 2
        if smaller >= _SMALLEST_PIECE_BYTES:
            self.cuts = Cuts(self._sizes, smaller)
        else:
            self.cuts = None


def back_up_if_bad(
    launchers: Sequence[Launcher], device: int, tensors: Sequence[Tensor], layout: Layout
) -> Restore | None:
    """Have the tensors copied if any launcher's scans found something, and return the function that puts them back.

    Return None if the copy would raise the peak of memory.
    """
    plan = layout.plan(_BackupPlan, device)
    cuts = plan.cuts
    if cuts is None or not gpu.has_room_below_peak(cuts.total, device):
        return None
    pieces = gpu.allocate_from_pool(cuts.piece_sizes, device)
    if pieces is None:
        plan.note_no_room(cuts.piece_bytes)
        return None
    # Ask for the addresses after the last allocation, since any allocation may move a tensor.
    copies = cuts.copies(_addresses(tensors), _addresses(pieces))
    for launcher in launchers:
        launcher.copy_if_bad(copies)

    def restore() -> None:
        # Ask for the addresses again: a kernel that falls back to the CPU moves the tensors that it updates.
        parts = cuts.copies(_addresses(tensors), _addresses(pieces))
        for in_tensor, in_piece, size in parts.tolist():
            launchers[0].copy(in_tensor, in_piece, size)
        pieces.clear()

    return restore


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))

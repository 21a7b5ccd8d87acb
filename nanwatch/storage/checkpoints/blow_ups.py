"""Finds the checkpoints that are finite, but were saved after training had blown up."""

from __future__ import annotations

from typing import Sequence

# These are multiples of the size of the weights in the checkpoint before.
_CALM = 1.5
_STEEP = 2.0
_FAR_AFTER_CALM = 10.0
_FAR = 100.0  # where nothing shows how fast the weights usually grow, as at the start of a run


def blown_up(sizes: Sequence[float]) -> dict[int, int]:
    """Return, for the index of each blown-up checkpoint, the index of the last good one before it.

    `sizes` are those of the weights of one run's checkpoints, the oldest first. Each is above 0.
    """
    found: dict[int, int] = {}
    for good in range(len(sizes) - 1):
        if good in found or not _rises_far_after(sizes, good):
            continue
        for later in range(good + 1, len(sizes)):
            if sizes[later] <= _STEEP * sizes[good]:  # the run went back
                break
            found[later] = good
    return found


def _rises_far_after(sizes: Sequence[float], index: int) -> bool:
    end = index
    while end + 1 < len(sizes) and sizes[end + 1] > _STEEP * sizes[end]:
        end += 1
    was_calm = index > 0 and sizes[index] <= _CALM * sizes[index - 1]
    if was_calm:
        return sizes[end] > _FAR_AFTER_CALM * sizes[index]
    return sizes[end] > _FAR * sizes[index]

"""Says how far an undo fell short of "as before this step"."""

from __future__ import annotations

from typing import NamedTuple, Sequence


class Undone(NamedTuple):
    """What an undo could not put back. With all the defaults, it was complete."""

    harmed: Sequence[str] = ()  # tensors that are still non-finite
    uncopied: Sequence[str] = ()  # tensors that were written to, and were too large to copy
    unwatched: Sequence[str] = ()  # unwatched layers that keep the step's finite changes to their state
    keeps_earlier_calls: bool = False  # clean calls that were not the step's own have changed the statistics
    keeps_other_threads: bool = False  # a call in another thread has changed them, and only that thread has the copy

    def merged_with(self, other: Undone) -> Undone:
        return Undone(
            harmed=[*self.harmed, *other.harmed],
            uncopied=[*self.uncopied, *other.uncopied],
            unwatched=[*self.unwatched, *other.unwatched],
            keeps_earlier_calls=self.keeps_earlier_calls or other.keeps_earlier_calls,
            keeps_other_threads=self.keeps_other_threads or other.keeps_other_threads,
        )

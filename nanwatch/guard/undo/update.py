"""Takes back an update that was issued before its step had been checked."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ...framework.tensors import Tensor
from ...scan.choose import save_values
from ...scan.scanner import Restore


class UpdateCopy(NamedTuple):
    """All that one update writes to, and the functions that put back its earlier values."""

    tensors: Sequence[Tensor]
    restores: Sequence[Restore]

    def restore(self) -> Callable[[], Any] | None:
        """Take the update back. Return a function that applies it again, or None if there was no memory for that."""
        try:
            return save_values(self.tensors)
        except MemoryError:
            return None
        finally:
            for restore in self.restores:
                restore()

"""Scans the tensors that a pipeline's stage sends on. The pipeline frees their memory before their backward comes."""

from __future__ import annotations

from collections import deque
from typing import Iterable, Sequence

from ..messages import say
from .record import ScanGroup, Scans, TensorRole
from .tape import Source, TapedTensor

_MAX_SENT = 256  # tensors on their way through a pipeline


class SentScans:
    """Keeps the scan of each tensor that one thread has sent, until a backward starts from that tensor."""

    def __init__(self) -> None:
        self._scans: deque[Scans] = deque()  # oldest first; each has one group of one tensor

    def add(self, sent: Iterable[TapedTensor]) -> None:
        """Queue the scans of those of the tensors that take gradients."""
        for taped in sent:
            if taped.is_differentiable:
                group = ScanGroup(TensorRole.SENT, [taped()], names=[say("harm.sent")], sources=[taped])
                self._scans.append(Scans([group]))
        while len(self._scans) > _MAX_SENT:
            self._scans.popleft().discard()

    def take(self, roots: Sequence[Source]) -> list[Scans]:
        """Remove and return the scans of those of the roots that were sent."""
        taken = []
        for scans in self._scans:
            sent = scans.groups[0].sources[0]
            if any(sent is root for root in roots):
                taken.append(scans)
        for scans in taken:
            self._scans.remove(scans)
        return taken

    def clear(self) -> None:
        """Give up all the scans without reading them."""
        while self._scans:
            self._scans.pop().discard()

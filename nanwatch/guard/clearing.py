"""Finds out whether the program clears an optimizer's gradients between two of its updates.

Gradients can be cleared in more ways than anyone can list, so this looks at their values. It copies a few small ones
now and then, and reads the copies only at a fault. A healthy step thus never waits for it.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from itertools import chain
from typing import Iterable, Sequence

from ..capture.inventory import TensorSlot
from ..diagnose.incident import KeptGradient
from ..framework import tensors
from ..framework.tensors import Tensor
from ..scan.choose import scan_now

_MAX_WEIGHTS = 4
_SMALL_ELEMENTS = 4096
_MAX_ELEMENTS = 1 << 18  # for a model that has no small weight
_MAX_BACKWARDS = 64  # between two updates
_SAMPLES_KEPT = 4
_RECENT_SAMPLES = 2
_MAX_GAP = 16  # updates between two samples; a program may stop clearing at any time


class _Sample:
    """Holds copies of a few gradients, from just before each backward between two updates."""

    def __init__(self, slots: Sequence[TensorSlot]) -> None:
        self.backwards = 0
        self._copies: list[tuple[TensorSlot, list[Tensor]]] = [(slot, []) for slot in slots]

    def before_backward(self) -> None:
        self.backwards += 1
        with_gradient = []
        for slot, copies in self._copies:
            gradient = _dense_gradient(slot)
            if gradient is not None and self.backwards <= _MAX_BACKWARDS:
                with_gradient.append((slot, [*copies, tensors.copy_of(gradient)]))
        self._copies = with_gradient

    def never_cleared(self) -> list[str]:
        """Name the weights whose gradient held something before every backward.

        One backward is not enough to tell: a GAN's generator adds to gradients that are cleared before their own turn.
        """
        names = []
        for slot, copies in self._copies:
            readings = scan_now(copies)
            if all(peak > 0 or index in readings.bad for index, peak in enumerate(readings.peaks)):
                names.append(slot.name)
        return names


class ClearingProbe:
    """Samples one optimizer's gradients after its updates 1, 2, 3, 5, 9 and 17, and then after every 16th."""

    def __init__(self) -> None:
        self._updates = 0
        self._next_sample_at = 1
        self._next_choice_at = 1
        self._slots: Sequence[TensorSlot] = ()
        self._open: _Sample | None = None
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES_KEPT)

    def note_update(self) -> None:
        self._updates += 1
        if self._open is not None and self._open.backwards:
            self._samples.append(self._open)
        self._open = None

    def before_backward(self, slots_by_model: Iterable[Sequence[TensorSlot]]) -> None:
        """Copy some of the gradients of these weights, if a sample is open or due."""
        updates = self._updates
        if updates >= self._next_sample_at:
            if updates >= self._next_choice_at:  # to choose takes longer than to copy, so it is done ever more seldom
                self._next_choice_at = max(2, 2 * updates - 1)
                self._slots = ()
            if not self._slots:
                self._slots = _choose_weights(slots_by_model)
            self._next_sample_at = min(self._next_choice_at, updates + _MAX_GAP)
            self._open = _Sample(self._slots)
        if self._open is not None:
            self._open.before_backward()

    def kept_gradient(self) -> KeptGradient | None:
        """Find a gradient that was not cleared in most of the samples, or in each of the latest."""
        found = [sample.never_cleared() for sample in self._samples]
        counts = Counter(chain.from_iterable(found))
        for name, count in counts.most_common():
            is_recent = all(name in names for names in found[-_RECENT_SAMPLES:])
            if is_recent or 2 * count > len(found):
                return KeptGradient(name, count, len(found))
        return None


def _choose_weights(slots_by_model: Iterable[Sequence[TensorSlot]]) -> list[TensorSlot]:
    """Choose a few small weights that have a gradient, from the first to the last."""
    candidates = []
    sizes = []
    for slots in slots_by_model:
        for slot in slots:
            gradient = _dense_gradient(slot)
            if gradient is not None:
                candidates.append(slot)
                sizes.append(math.prod(gradient.shape))
    limit = min(_MAX_ELEMENTS, max(_SMALL_ELEMENTS, min(sizes, default=0)))
    small = [slot for slot, size in zip(candidates, sizes) if size <= limit]
    if len(small) <= _MAX_WEIGHTS:
        return small
    return [small[index * (len(small) - 1) // (_MAX_WEIGHTS - 1)] for index in range(_MAX_WEIGHTS)]


def _dense_gradient(slot: TensorSlot) -> Tensor | None:
    weight = slot.fetch()
    if weight is None or weight.stop_gradient:
        return None
    gradient = tensors.gradient_of(weight)
    if gradient is None or not tensors.has_memory(gradient) or not gradient.is_dense():
        return None
    return gradient

"""Remembers how a model's training began, so that a diagnosis can tell what has changed since."""

from __future__ import annotations

import weakref
from typing import Iterable, Sequence

from ..capture.inventory import LayerInfo
from ..capture.record import ScanGroup, TensorRole
from ..framework.tensors import Tensor
from ..scan.readings import Readings


class Baseline:
    """The size of a model's first weights, and the tensors that its first step was given."""

    def __init__(self) -> None:
        self._peaks: dict[LayerInfo, float] = {}
        self.peaks_by_name: dict[str, float] = {}  # of each weight
        self._inputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id

    @property
    def has_peaks(self) -> bool:
        return bool(self._peaks)

    def peak_of(self, layer: LayerInfo) -> float:
        """Return the layer's largest weight, as it was built or last loaded. Return 0 if that is not known."""
        return self._peaks.get(layer, 0.0)

    def note_weights(self, groups: Sequence[ScanGroup], readings: Sequence[Readings]) -> None:
        """Take the scanned weights as the first ones."""
        self._peaks = {}
        self.peaks_by_name = {}
        for group, read in zip(groups, readings):
            if group.role is not TensorRole.WEIGHT:
                continue
            for slot, peak in zip(group.slots, read.peaks):
                if slot is not None:
                    self._peaks[slot.layer] = max(peak, self.peak_of(slot.layer))
                    self.peaks_by_name[slot.name] = peak

    def note_inputs(self, inputs: Iterable[Tensor]) -> None:
        for tensor in inputs:
            self._inputs[id(tensor)] = tensor

    def was_input(self, tensor: Tensor) -> bool:
        return self._inputs.get(id(tensor)) is tensor

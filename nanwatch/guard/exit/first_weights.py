"""Remembers a model's weights at its first call, so that a rescue can tell which of them the run has changed."""

from __future__ import annotations

import weakref
import zlib
from typing import NamedTuple

import numpy as np

from ...framework import layers, tensors
from ...framework.layers import Layer
from ...framework.tensors import Tensor

_MIN_BASE_BYTES = 4 << 20
_MAX_SAMPLE_BYTES = 4 << 20  # of the trainable weights, which are read only to see whether training has begun


class _Record(NamedTuple):
    tensor: weakref.ref[Tensor]
    dtype: str
    checksum: int | None


class FirstWeights:
    """Holds the type of each weight, and a checksum of a frozen base and of the smallest trainable weights."""

    def __init__(self, model: Layer) -> None:
        weights = _weights_of(model)
        self._base = {id(each) for each in _frozen_base(weights)}
        self._sample = {id(each) for each in _smallest_trainable(weights)}
        self._records: dict[int, _Record] = {}
        for weight in weights:
            checksum = None
            if id(weight) in self._base or id(weight) in self._sample:
                checksum = _checksum(weight)
            self._records[id(weight)] = _Record(weakref.ref(weight), tensors.name_of_dtype(weight.dtype), checksum)

    def is_unchanged_base(self, weight: Tensor) -> bool:
        """Return True if the weight is part of a large frozen base, and has the very bytes that it had at first."""
        return id(weight) in self._base and self._is_unchanged(weight)

    def is_untrained(self) -> bool:
        """Return True if some trainable weights were read, and none of them has changed."""
        sample = [self._records[key].tensor() for key in self._sample]
        return bool(sample) and all(each is not None and self._is_unchanged(each) for each in sample)

    def dtype_of(self, weight: Tensor) -> str | None:
        """Return the type that the weight had, or None if the model did not have this weight."""
        record = self._records.get(id(weight))
        if record is None or record.tensor() is not weight:
            return None
        return record.dtype

    def _is_unchanged(self, weight: Tensor) -> bool:
        if self.dtype_of(weight) != tensors.name_of_dtype(weight.dtype) or not _is_readable(weight):
            return False
        return _checksum(weight) == self._records[id(weight)].checksum


def is_statistic(tensor: Tensor) -> bool:
    """Return True for a parameter that looks like BatchNorm's running mean: frozen, flat, and never trained."""
    return _is_frozen(tensor) and len(tensor.shape) < 2


def _is_frozen(weight: Tensor) -> bool:
    """A weight that was trained before it was frozen still has a gradient, even after `clear_grad()`."""
    return weight.stop_gradient and tensors.gradient_of(weight) is None


def _is_readable(weight: Tensor | None) -> bool:
    return weight is not None and weight.is_dense() and tensors.has_memory(weight)


def _weights_of(model: Layer) -> list[Tensor]:
    found = {}
    for each in layers.all_layers(model):
        for weight in layers.parameters_of(each.layer).values():
            if _is_readable(weight):
                found[id(weight)] = weight
    return list(found.values())


def _frozen_base(weights: list[Tensor]) -> list[Tensor]:
    """Return the frozen weights if they are large, and at least half of the model. Others are cheap to save."""
    frozen = [each for each in weights if _is_frozen(each) and not is_statistic(each)]
    size = sum(map(tensors.size_of, frozen))
    if size < _MIN_BASE_BYTES or 2 * size < sum(map(tensors.size_of, weights)):
        return []
    return frozen


def _smallest_trainable(weights: list[Tensor]) -> list[Tensor]:
    chosen = []
    room = _MAX_SAMPLE_BYTES
    for weight in sorted(weights, key=tensors.size_of):
        if not weight.stop_gradient and tensors.size_of(weight) <= room:
            chosen.append(weight)
            room -= tensors.size_of(weight)
    return chosen


def _checksum(weight: Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(weight.numpy()).data)

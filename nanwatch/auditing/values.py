"""Knows the emulated type of each tensor in a pass, and rounds tensors to it."""

from __future__ import annotations

import weakref
from typing import NamedTuple, Sequence

import numpy as np

from ..framework import auto_cast, tensors
from ..framework.tensors import Tensor
from . import masks, rounding
from .data import RANGE
from .ledger import Finding, Ledger, Place, Taint
from .rounding import Reading
from .rules import Setting


class Value(NamedTuple):
    """Describes what a tensor holds. The tensor itself is always float32."""

    is_half: bool
    reading: Reading = Reading()
    taint: Taint | None = None
    producer: Place | None = None
    entry: Place | None = None  # the op on the white list at which half precision began


def is_emulated(tensor: Tensor) -> bool:
    """Return whether a tensor is one that can stand for half precision: dense, float32 and not empty."""
    if not tensor.is_dense() or not tensors.has_memory(tensor) or 0 in tensor.shape:
        return False
    return tensors.name_of_dtype(tensor.dtype) == "float32"


def read(tensor: Tensor) -> Reading:
    """Measure a float32 tensor."""
    return rounding.read(auto_cast.float32_values(tensor))


class Values:
    """Maps tensors to their Value, without keeping them alive."""

    def __init__(self, setting: Setting, ledger: Ledger) -> None:
        self._setting = setting
        self._ledger = ledger
        self._limit = rounding.LIMITS[setting.dtype]
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def find(self, tensor: Tensor) -> Value | None:
        """Return a tensor's value, or None if this pass has not met the tensor."""
        entry = self._by_id.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return None
        return entry[1]

    def of(self, tensor: Tensor) -> Value:
        """Return a tensor's value. An unknown tensor counts as float32."""
        value = self.find(tensor)
        if value is None:
            return Value(is_half=False)
        return value

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._by_id[id(tensor)] = (weakref.ref(tensor), value)

    def is_too_large(self, value: Value) -> bool:
        """Return whether a half-precision value has overflowed earlier, and has kept its size."""
        return value.is_half and value.reading.peak >= self._limit

    def rounded_peak(self, value: Value) -> float:
        """Return the peak that a value has once it is rounded."""
        peak = np.array([value.reading.peak], "float32")
        rounding.round_in_place(peak, self._setting.dtype)
        return float(peak[0])

    def narrow(
        self, tensor: Tensor, value: Value, suspects: Sequence[Place], may_be_mask: bool, is_inherited: bool = False
    ) -> Value:
        """Round a tensor in place, and return its new value. An overflow is blamed on the first of the `suspects`."""
        place = suspects[0]
        values = auto_cast.float32_values(tensor)
        reading = value.reading
        taint = value.taint
        makes_inf = False
        if reading.peak >= self._limit:
            finding = Finding(place, RANGE, reading.peak, suspects)
            is_mask = may_be_mask and not is_inherited and masks.looks_like_mask(values)
            if not is_mask and not is_inherited:
                finding = self._ledger.report(finding)
            makes_inf = is_mask or self._setting.makes_inf
            if makes_inf and (taint is None or taint.is_mask):
                taint = Taint(finding, is_mask)

        rounding.round_in_place(values, self._setting.dtype)
        if makes_inf:
            rounding.overflow_in_place(values, self._setting.dtype)
            reading = rounding.read(values)
        auto_cast.write_back(tensor, values)
        self._ledger.note_peak(place, True, reading.peak)
        return value._replace(is_half=True, reading=reading, taint=taint)

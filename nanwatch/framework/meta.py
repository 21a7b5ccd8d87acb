"""Checks that Paddle keeps a dense tensor's type, shape, strides and address where native/meta.c would read them."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import numpy as np
from paddle.base import core

from ..native import compiled
from .tensors import Tensor, name_of_dtype

_DTYPES = ["float16", "bfloat16", "float32", "float64", "int32"]  # the four kinds in order, and one that is none
_SHAPE, _STRIDES = [2, 3, 5], [15, 5, 1]
_MAX_PADDED_BYTES = 4096  # of a probe's allocation
_NAME = "nanwatch_probe"  # with a name of its own, a probe uses up none of those that end up in checkpoints


class Meta(NamedTuple):
    dense_class: int
    dtype: int
    shape: list[int]
    strides: list[int]
    offset: int  # in bytes
    allocation: int  # a pointer


@functools.lru_cache(maxsize=None)
def confirm_meta() -> bool:
    """If not, the compiled core goes on asking Paddle. Not for import time: to allocate fixes the allocator's flags."""
    probes = list(map(_probe, _DTYPES))
    if [name_of_dtype(probe.dtype) for probe in probes] != _DTYPES or not all(map(_points_to_its_body, probes)):
        return False
    found = [Meta(*compiled.read_meta(probe)) for probe in probes]
    if any((meta.shape, meta.strides) != (_SHAPE, _STRIDES) for meta in found):
        return False
    if len({meta.dense_class for meta in found}) != 1 or len({meta.dtype for meta in found}) != len(found):
        return False
    compiled.trust_meta(found[0].dense_class, [meta.dtype for meta in found[:-1]], _class_of_memory(probes[0]))
    return True


def _class_of_memory(probe: Tensor) -> int:
    """0 if the address is not where it is looked for. The pointer is followed only if it behaves as the right one."""
    try:
        half = Tensor(probe.get_tensor()._slice(1, 2), core.CPUPlace(), _NAME)
    except (AttributeError, TypeError, ValueError):  # that private API has moved
        return 0
    whole, part, other = (Meta(*compiled.read_meta(each)) for each in (probe, half, _probe("float32")))
    if not (whole.allocation == part.allocation != other.allocation):
        return 0
    memory_class, address, size = (ctypes.c_size_t * 3).from_address(part.allocation)
    is_there = (address, address + part.offset) == (probe.data_ptr(), half.data_ptr()) and part.offset > 0
    return memory_class if is_there and 2 * part.offset <= size <= _MAX_PADDED_BYTES else 0


def _probe(dtype: str) -> Tensor:
    zeros = np.zeros(_SHAPE, "uint16" if dtype == "bfloat16" else dtype)
    return Tensor(value=zeros, place=core.CPUPlace(), name=_NAME)


def _points_to_its_body(probe: Tensor) -> bool:
    """Whether its first word is safe to follow: pybind11's handle on the body begins with the same one."""
    return _first_word(probe) == _first_word(probe.get_tensor()) != 0


def _first_word(instance: object) -> int:
    return ctypes.c_size_t.from_address(id(instance) + object.__basicsize__).value

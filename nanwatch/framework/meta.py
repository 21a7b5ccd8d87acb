"""Checks that Paddle keeps a dense tensor's form, memory and gradient where native/meta.c reads them."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import numpy as np
from paddle.base import core

from ..native import compiled
from . import gpu
from .observers import unobserved
from .tensors import Tensor, gradient_of, name_of_dtype

_DTYPES = ["float16", "bfloat16", "float32", "float64", "int32"]  # the four kinds in order, and one that is none
_SHAPE, _STRIDES = [2, 3, 5], [15, 5, 1]
_MAX_PADDED_BYTES = 4096  # of a probe's allocation
_LOWEST_ADDRESS = 1 << 16
_OWNER_BYTES = (16, 24)  # of a shared pointer's counts, by the C++ library
_CPU, _GPU = 1, 2  # Paddle's types of device
_NAME = "nanwatch_probe"  # with a name of its own, a probe uses up none of those that end up in checkpoints


class Meta(NamedTuple):
    dense_class: int
    dtype: int
    shape: list[int]
    strides: list[int]
    offset: int  # in bytes
    allocation: int  # a pointer


class Allocation(ctypes.Structure):
    """As in native/meta.c."""

    _fields_ = (
        ("memory_class", ctypes.c_size_t),
        ("address", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("deleter", ctypes.c_void_p),
        ("places", ctypes.c_uint8 * 8 * 2),  # Paddle 3 has a serial number in the first
    )

    def has_place(self, at: int, device_type: int, device: int) -> bool:
        return self.places[at][:2] == [device, device_type]


class Shared(ctypes.Structure):
    """A std::shared_ptr."""

    _fields_ = (("pointer", ctypes.c_size_t), ("owner", ctypes.c_size_t))

    @property
    def is_safe_to_follow(self) -> bool:
        """`make_shared` puts the object just behind its owner, which two words of anything else would hardly show."""
        return self.owner >= _LOWEST_ADDRESS and self.pointer - self.owner in _OWNER_BYTES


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
    compiled.trust_meta(found[0].dense_class, [meta.dtype for meta in found[:-1]])
    place_at = _find_place(probes[0])
    if place_at is not None:
        compiled.trust_memory(False, _allocation_of(probes[0]).memory_class, place_at)
    compiled.trust_gradients(_find_autograd_class())
    return True


@functools.lru_cache(maxsize=None)
def confirm_gpu_memory(index: int) -> bool:
    """The CPU's probes show where to look, and one on this GPU that its memory keeps the same there."""
    place_at = _find_place(_probe("float32")) if confirm_meta() else None
    if place_at is None:
        return False
    probe = gpu.allocate(1, index)
    memory = _allocation_of(probe)
    if memory.address != probe.data_ptr() or not memory.has_place(place_at, _GPU, index):
        return False
    compiled.trust_memory(True, memory.memory_class, place_at)
    return True


def _find_place(probe: Tensor) -> int | None:
    """Which of an allocation's `places` is the one. None unless its address and size are as expected too."""
    try:
        half = Tensor(probe.get_tensor()._slice(1, 2), core.CPUPlace(), _NAME)
    except (AttributeError, TypeError, ValueError):  # that private API has moved
        return None
    other = _probe("float32")
    whole, part, apart = (Meta(*compiled.read_meta(each)) for each in (probe, half, other))
    if not (whole.allocation == part.allocation != apart.allocation):  # only then is the pointer safe to follow
        return None
    memory = _allocation_of(probe)
    has_address = (memory.address, memory.address + part.offset) == (probe.data_ptr(), half.data_ptr())
    if not (has_address and 0 < 2 * part.offset <= memory.size <= _MAX_PADDED_BYTES):
        return None
    both = (memory, _allocation_of(other))
    return next((at for at in (0, 1) if all(each.has_place(at, _CPU, 0) for each in both)), None)


def _find_autograd_class() -> int:
    """The class of the object through which a tensor leads to its gradient; 0 if that is not the way."""
    probe = _probe("float32")
    with unobserved():
        probe.stop_gradient, probe.grad = False, _probe("float32")
    autograd = Shared.from_address(id(probe) + object.__basicsize__ + ctypes.sizeof(Shared))
    if not autograd.is_safe_to_follow:
        return 0
    gradient = Shared.from_address(autograd.pointer + ctypes.sizeof(ctypes.c_size_t))
    if not gradient.is_safe_to_follow or _word_at(gradient.pointer) != _first_word(gradient_of(probe)):
        return 0
    return _word_at(autograd.pointer)


def _allocation_of(probe: Tensor) -> Allocation:
    """A view, which lasts as long as the probe."""
    return Allocation.from_address(Meta(*compiled.read_meta(probe)).allocation)


def _probe(dtype: str) -> Tensor:
    zeros = np.zeros(_SHAPE, "uint16" if dtype == "bfloat16" else dtype)
    return Tensor(value=zeros, place=core.CPUPlace(), name=_NAME)


def _points_to_its_body(probe: Tensor) -> bool:
    """Whether its first word is safe to follow: pybind11's handle on the body begins with the same one."""
    return _first_word(probe) == _first_word(probe.get_tensor()) != 0


def _first_word(instance: object) -> int:
    return _word_at(id(instance) + object.__basicsize__)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value

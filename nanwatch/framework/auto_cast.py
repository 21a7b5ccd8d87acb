"""Reads the rules of Paddle's `auto_cast`, and lets a float32 tensor show another data type."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import inspect
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import paddle
from paddle import nn
from paddle.base import core

from . import tensors
from .layers import Layer
from .patches import Patches
from .tensors import Tensor

_module = importlib.import_module("paddle.amp.auto_cast")  # the attribute of that name is a function
_reshape = paddle._C_ops.reshape  # taken before any patch

_LEGACY_LINEAR = "FLAGS_use_legacy_linear"
_BATCH_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_OTHER_NORMS = (nn.LayerNorm, nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)


def open_block() -> dict[str, Any] | None:
    """Return the arguments of the innermost `auto_cast` block, or None. Paddle keeps them even on the CPU."""
    return _module.amp_state()


def op_lists(dtype: str, level: str, white: Iterable[str], black: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return the white list and the black list with these custom entries, by the names of the ops in `_C_ops`."""
    white_list, black_list = _module._update_list(set(white), set(black), level, dtype)
    return set(map(core._get_phi_kernel_name, white_list)), set(map(core._get_phi_kernel_name, black_list))


@functools.lru_cache(maxsize=None)
def list_names(op: str) -> tuple[str, ...]:
    """Return the names that `custom_black_list` needs for an op of `_C_ops`."""
    names = sorted(name for name in core.get_all_op_names() if core._get_phi_kernel_name(name) == op)
    if op == "matmul" and hasattr(paddle._C_ops, "linear_v2"):
        names.append("linear_v2")
    if not names:
        return (op,)
    return tuple(names)


def casts_bias_of_linear() -> bool:
    """Return whether `F.linear` is one op of the white list. If not, it is a `matmul` and an `add` that is on no list.

    It is one op on a GPU from Paddle 3.3. An audit on the CPU stands for a GPU.
    """
    if not hasattr(paddle._C_ops, "linear_v2") or any(paddle.get_flags(_LEGACY_LINEAR).values()):
        return False
    return paddle.is_compiled_with_cuda() or paddle.get_device() == "cpu"


def is_cast_by_decorate(layer: Layer, dtype: str) -> bool:
    """Return whether `paddle.amp.decorate` casts the layer's own parameters and buffers at level O2."""
    is_excluded = not getattr(layer, "_cast_to_low_precision", True)  # Paddle 2.6 has no such mark
    if is_excluded or isinstance(layer, _BATCH_NORMS):
        return False
    return dtype != "float16" or not isinstance(layer, _OTHER_NORMS)


@contextlib.contextmanager
def showing_dtype(dtype: str, applies_to: Callable[[Tensor], bool]) -> Iterator[None]:
    """Make `tensor.dtype` give `dtype` for some tensors, for a block. Only Python code sees it, and no kernel."""
    descriptor = inspect.getattr_static(Tensor, "dtype")
    shown = tensors.dtype_named(dtype)

    def get(tensor: Tensor) -> Any:
        if applies_to(tensor):
            return shown
        return descriptor.__get__(tensor)

    patches = Patches()
    patches.set(Tensor, "dtype", property(get))
    try:
        yield
    finally:
        patches.undo()


@contextlib.contextmanager
def wrapping_to(around: Callable[..., Tensor]) -> Iterator[None]:
    """Make calls of `Tensor.to` go to `around(to, tensor, ...)`, for a block."""
    patches = Patches()
    patches.wrap(Tensor, "to", around)
    try:
        yield
    finally:
        patches.undo()


def new_node(tensor: Tensor) -> Tensor:
    """Return the same values as a new node of the graph, so that the gradient of one use can have its own hook."""
    return _reshape(tensor, tensor.shape)


def float32_values(tensor: Tensor) -> np.ndarray:
    """Return a float32 tensor's values. If possible this is its own memory, so keep the tensor while you use it."""
    if _can_be_viewed(tensor):
        memory = (ctypes.c_char * tensors.size_of(tensor)).from_address(tensor.data_ptr())
        return np.frombuffer(memoryview(memory), "float32").reshape(tensor.shape)
    return np.array(tensor.numpy(), order="C")


def write_back(tensor: Tensor, values: np.ndarray) -> None:
    """Put what `float32_values` gave into the tensor, after a change. The graph does not notice."""
    if not _can_be_viewed(tensor):
        tensors.overwrite_from_host(tensor, values)


def _can_be_viewed(tensor: Tensor) -> bool:
    return tensor.place.is_cpu_place() and tensor.is_contiguous()

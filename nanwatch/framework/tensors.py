"""Reading, copying and moving Paddle tensors."""

from __future__ import annotations

import functools
from math import prod
from typing import Any, Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from .. import native
from ..core.arrays import FLOAT_TYPES, Array, from_bfloat16, to_bfloat16
from ..errors import NoSuchDevice
from .observers import current, observing

DTYPE_CLASSES = (core.VarDesc.VarType, core.DataType)
PLACE_CLASSES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace, core.CustomPlace, core.XPUPlace)

_ENUM_NAMES = {"FP16": "float16", "BF16": "bfloat16", "FP32": "float32", "FP64": "float64"}
_dtype_names: dict[Any, str] = {}

# Unpatched, so that nanwatch's own copies are never recorded as the user's ops.
detach = Tensor.detach
_clone = Tensor.clone
_copy_into = Tensor.copy_
clear_gradient = Tensor.clear_gradient

add_gradient_hook = Tensor._register_grad_hook
remove_gradient_hook = Tensor._remove_grad_hook
has_memory = Tensor._is_initialized
_inplace_version = Tensor._inplace_version
_offset = Tensor._offset
_gradient = Tensor._grad_ivar
place_key = Tensor._place_str.__get__


def name_of_dtype(dtype: Any) -> str:
    name = _dtype_names.get(dtype)
    if name is None:
        name = _dtype_names[dtype] = _ENUM_NAMES.get(dtype.name, dtype.name.lower())
    return name


def dtype_named(name: str) -> Any:
    dtype = getattr(paddle, name, None)
    if isinstance(dtype, DTYPE_CLASSES):
        return dtype
    return getattr(core.DataType, name.upper())


def is_float(tensor: Tensor) -> bool:
    return name_of_dtype(tensor.dtype) in FLOAT_TYPES


def is_defined(tensor: Tensor) -> bool:
    """False for the placeholders that some ops return. Most methods crash the process on those."""
    return has_memory(tensor) or (tensor.is_dense() and 0 in tensor.shape and len(tensor.shape) > 0)


@native.twin
def version(tensor: Tensor) -> int:
    """Rises with each in-place op on the tensor's memory."""
    return _inplace_version(tensor) if tensor.is_dense() and has_memory(tensor) else 0


def storage(tensor: Tensor) -> int:
    """The same number for all views of one allocation; 0 where there is none."""
    return tensor.data_ptr() - _offset(tensor) if tensor.is_dense() and has_memory(tensor) else 0


def address(tensor: Tensor) -> int:
    """Where a dense tensor's first element lies; 0 for any other. Asking one without memory may raise."""
    return tensor.data_ptr() if tensor.is_dense() and has_memory(tensor) else 0


@native.twin
def size_of(tensor: Tensor) -> int:
    """In bytes."""
    return prod(tensor.shape) * tensor.element_size() if has_memory(tensor) else 0


def dense_part(tensor: Tensor) -> Any:
    """The dense tensor that holds the values of a sparse or distributed one, or None."""
    if not has_memory(tensor):
        return None
    if tensor.is_dense():
        return tensor
    if tensor.is_selected_rows():
        return tensor._get_tensor_from_selected_rows()
    if tensor.is_dist():
        return tensor._local_value()
    return tensor.values() if tensor.is_sparse() else None


def copy_of(tensor: Tensor) -> Any:
    """The same values in memory of their own, outside any graph."""
    alias = detach(tensor._local_value() if tensor.is_dist() and has_memory(tensor) else tensor)
    return _clone(alias) if has_memory(alias) and alias.is_dense() else alias


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """Put earlier values back, unless the tensor has since changed its form or lost its memory."""
    if tensor.is_dist() and has_memory(tensor):
        tensor = tensor._local_value()
    if has_memory(tensor) and has_memory(source) and (tensor.shape, tensor.dtype) == (source.shape, source.dtype):
        _copy_into(detach(tensor), source, True)


def restore_memory(tensor: Tensor, earlier: Tensor) -> None:
    """Give a tensor back the memory that it had when `earlier` was detached from it.

    After `tensor.data = other` the two share their memory, so to overwrite the tensor would change `other` too.
    """
    if address(tensor) and address(earlier) and address(tensor) != address(earlier):
        detach(earlier)._share_underline_tensor_to(tensor)


def device_of(tensor: Tensor) -> str:
    """A name that `paddle.set_device` accepts."""
    return device_name(tensor.place)


def device_name(place: Any) -> str:
    name = str(place)[len("Place(") : -1]
    return "cpu" if name.endswith("pinned") or name.startswith("undefined") else name


def place_named(device: str) -> Any:
    return paddle.device._convert_to_place(device)


def checked_device(device: str) -> str:
    """The full name of a device that exists here."""
    cards = paddle.device.cuda.device_count() if core.is_compiled_with_cuda() else 0  # Paddle lists them from 3.3
    others = [*paddle.device.get_available_device(), *(paddle.device.get_available_custom_device() or ())]
    available = ["cpu", *(f"gpu:{index}" for index in range(cards)), *others]
    plain = device.strip().lower().replace("cuda", "gpu")
    for name in (device, f"{device}:0", plain, f"{plain}:0"):
        if name in available:
            return name
    raise NoSuchDevice(f"there is no device {device!r} here; choose from {', '.join(dict.fromkeys(available))}")


@functools.lru_cache(maxsize=None)
def only_cpu_exists() -> bool:
    return not (core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type())


def to_host(tensor: Tensor) -> Array:
    dtype = name_of_dtype(tensor.dtype)
    dense = dense_part(tensor)
    if dense is None:
        shape = list(tensor.shape)
        return Array(np.zeros(shape if 0 in shape else [0], "float32" if dtype == "bfloat16" else dtype), dtype)
    data = dense.numpy()
    return Array(from_bfloat16(data) if dtype == "bfloat16" else data, dtype)


def from_host(array: Array, device: str, needs_gradient: bool = False) -> Any:
    data = to_bfloat16(array.data) if array.dtype == "bfloat16" else np.array(array.data, order="C")
    return Tensor(value=data, place=place_named(device), zero_copy=False, stop_gradient=not needs_gradient)


def gradient_of(parameter: Tensor) -> Any:
    """Mixed precision may move the gradient to `main_grad`, and sharding stage 3 keeps a slice in `bw_storage`."""
    gradient = _gradient(parameter)
    if gradient is None:
        gradient = getattr(parameter, "main_grad", None)
    return getattr(parameter, "bw_storage", None) if gradient is None else gradient


def zero_gradient(parameter: Tensor, keep_buffer: bool) -> None:
    """In place: `clear_gradient(True)` would cut a gradient loose from a fused buffer."""
    gradient, main = _gradient(parameter), getattr(parameter, "main_grad", None)
    if gradient is not None and not (keep_buffer and (gradient.is_dense() or gradient.is_dist())):
        clear_gradient(parameter, False)
        gradient = None
    for each in (gradient, main):
        dense = None if each is None else dense_part(each)
        if dense is not None:
            overwrite(dense, paddle.zeros_like(dense))


@native.twin
def gradients_of(parameters: Sequence[Tensor]) -> list[Any]:
    gradients = list(map(_gradient, parameters))
    return gradients if holds_only_tensors(gradients) else list(map(gradient_of, parameters))


@native.twin
def holds_only_tensors(items: Sequence[Any]) -> bool:
    """`None in items` would compare element by element, with Paddle's `==`."""
    return type(None) not in map(type, items)


def backward_from(roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
    """Paddle 2.6 cannot start backward from two outputs of one op, so several roots are summed into one.

    Nor can it sum an empty tensor, such as the last result of `batch_norm`.
    """
    pairs = [(root, seed) for root, seed in zip(roots, seeds) if 0 not in root.shape]
    if len(roots) == 1 or not pairs:
        return paddle.autograd.backward(list(roots), list(seeds))
    with observing(current.observer.replace(on_op=None)):
        total = sum((root * seed).sum().astype(roots[0].dtype) for root, seed in pairs)
    return paddle.autograd.backward([total])


# For native/tensors.c
native.share(Tensor=Tensor, has_memory=has_memory, inplace_version=_inplace_version, detach=detach)
native.share(is_dense=Tensor.is_dense, is_contiguous=Tensor.is_contiguous, data_ptr=Tensor.data_ptr)
native.share(element_size=Tensor.element_size, shape=Tensor.shape, dtype=Tensor.dtype)
native.share(persistable=Tensor.persistable, stop_gradient=Tensor.stop_gradient)
native.share(gradient=_gradient, gradient_of=gradient_of)

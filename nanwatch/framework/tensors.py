"""Reads, copies and moves Paddle tensors."""

from __future__ import annotations

import functools
from math import prod
from typing import Any, Callable, Sequence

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

# The types whose member of Paddle's enum is not simply their name in capitals.
_ENUM_NAMES = {"FP16": "float16", "BF16": "bfloat16", "FP32": "float32", "FP64": "float64"}
_dtype_names: dict[Any, str] = {}  # the cache of `name_of_dtype`

# These are taken before any patch, so that nanwatch's own calls are never recorded as the user's ops.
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
place_key = Tensor._place_str.__get__  # takes a tensor, and returns a string that names its place


def name_of_dtype(dtype: Any) -> str:
    """Return the public name of one of Paddle's data types, such as "float32"."""
    name = _dtype_names.get(dtype)
    if name is None:
        name = _ENUM_NAMES.get(dtype.name, dtype.name.lower())
        _dtype_names[dtype] = name
    return name


def dtype_named(name: str) -> Any:
    """Return the data type for which `name_of_dtype` gives this name."""
    dtype = getattr(paddle, name, None)
    if isinstance(dtype, DTYPE_CLASSES):
        return dtype
    return getattr(core.DataType, name.upper())


def is_float(tensor: Tensor) -> bool:
    """Return whether a tensor has a floating-point or complex type that nanwatch scans."""
    return name_of_dtype(tensor.dtype) in FLOAT_TYPES


def is_defined(tensor: Tensor) -> bool:
    """Return False for the placeholders that some ops return. Most methods crash the process on those."""
    if has_memory(tensor):
        return True
    return tensor.is_dense() and 0 in tensor.shape  # an empty tensor needs no memory


@native.twin
def version(tensor: Tensor) -> int:
    """Return a number that rises with each in-place op on a dense tensor's memory, or 0 for any other tensor."""
    if tensor.is_dense() and has_memory(tensor):
        return _inplace_version(tensor)
    return 0


def storage(tensor: Tensor) -> int:
    """Return a number that is the same for all views of one allocation, or 0 if there is none."""
    if tensor.is_dense() and has_memory(tensor):
        return tensor.data_ptr() - _offset(tensor)
    return 0


def address(tensor: Tensor) -> int:
    """Return the address of a dense tensor's first element, or 0 for any other tensor."""
    if tensor.is_dense() and has_memory(tensor):  # without memory, `data_ptr` may raise
        return tensor.data_ptr()
    return 0


@native.twin
def size_of(tensor: Tensor) -> int:
    """Return a tensor's size in bytes, or 0 if it has no memory."""
    if has_memory(tensor):
        return prod(tensor.shape) * tensor.element_size()
    return 0


def dense_part(tensor: Tensor) -> Any:
    """Return the dense tensor that holds the values of a dense, sparse or distributed one, or None."""
    if not has_memory(tensor):
        return None
    if tensor.is_dense():
        return tensor
    if tensor.is_selected_rows():
        return tensor._get_tensor_from_selected_rows()
    if tensor.is_dist():
        return tensor._local_value()
    if tensor.is_sparse():
        return tensor.values()
    return None


def copy_of(tensor: Tensor) -> Any:
    """Return the same values outside any graph. If they are dense, they get memory of their own."""
    if tensor.is_dist() and has_memory(tensor):
        tensor = tensor._local_value()
    alias = detach(tensor)
    if has_memory(alias) and alias.is_dense():
        return _clone(alias)
    return alias


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """Put earlier values back, unless the tensor has since changed its shape or type, or lost its memory."""
    if tensor.is_dist() and has_memory(tensor):
        tensor = tensor._local_value()
    if not has_memory(tensor) or not has_memory(source):
        return
    if tensor.shape == source.shape and tensor.dtype == source.dtype:
        _copy_into(detach(tensor), source, True)


def overwrite_from_host(tensor: Tensor, values: np.ndarray) -> None:
    """Put back what `tensor.numpy()` gave. The values are cast if the tensor has been cast since."""
    source = Tensor(value=np.array(values, order="C"), place=tensor.place, zero_copy=False)
    if source.dtype != tensor.dtype:
        source = source.astype(tensor.dtype)
    overwrite(tensor, source)


def restore_memory(tensor: Tensor, earlier: Tensor) -> None:
    """Give a tensor back the memory that it had when `earlier` was detached from it.

    After `tensor.data = other` the two share their memory, so to overwrite the tensor would change `other` too.
    """
    if address(tensor) and address(earlier) and address(tensor) != address(earlier):
        detach(earlier)._share_underline_tensor_to(tensor)


def separate_version(tensor: Tensor) -> Callable[[], None]:
    """Give a dense tensor an in-place version of its own, on the same memory. Return a function that undoes that.

    Backward refuses a tensor whose version has risen since forward used it, and a version cannot be lowered.
    """
    earlier = detach(tensor)
    separate = Tensor()
    separate.get_tensor()._share_data_with(tensor.get_tensor())
    separate._share_underline_tensor_to(tensor)
    return functools.partial(earlier._share_underline_tensor_to, tensor)


def device_of(tensor: Tensor) -> str:
    """Return the name of a tensor's device, in a form that `paddle.set_device` accepts."""
    return device_name(tensor.place)


def device_name(place: Any) -> str:
    """Return the name of a place, in a form that `paddle.set_device` accepts."""
    name = str(place)[len("Place(") : -len(")")]
    if name.endswith("pinned") or name.startswith("undefined"):
        return "cpu"
    return name


def place_named(device: str) -> Any:
    """Return Paddle's place for the name of a device."""
    return paddle.device._convert_to_place(device)


def checked_device(device: str) -> str:
    """Return the full name of a device, such as "gpu:0" for "cuda". Raise NoSuchDevice if it does not exist here."""
    available = _available_devices()
    normalized = device.strip().lower().replace("cuda", "gpu")
    for name in (device, f"{device}:0", normalized, f"{normalized}:0"):
        if name in available:
            return name
    raise NoSuchDevice(f"there is no device {device!r} here; choose from {', '.join(available)}")


def _available_devices() -> list[str]:
    """List the name of each device once."""
    names = ["cpu"]
    if core.is_compiled_with_cuda():  # `get_available_device` lists the GPUs only from Paddle 3.3
        names += [f"gpu:{index}" for index in range(paddle.device.cuda.device_count())]
    names += paddle.device.get_available_device()
    custom_devices = paddle.device.get_available_custom_device()
    if custom_devices:
        names += custom_devices
    return list(dict.fromkeys(names))


@functools.lru_cache(maxsize=None)
def only_cpu_exists() -> bool:
    """Return whether this Paddle supports no device but the CPU."""
    return not (core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type())


def to_host(tensor: Tensor) -> Array:
    """Copy a tensor's values to the host. A tensor without values gives an empty array."""
    dtype = name_of_dtype(tensor.dtype)
    dense = dense_part(tensor)
    if dense is None:
        return _empty_array(list(tensor.shape), dtype)
    data = dense.numpy()
    if dtype == "bfloat16":
        data = from_bfloat16(data)
    return Array(data, dtype)


def _empty_array(shape: list[int], dtype: str) -> Array:
    """Return an array without elements. It has the given shape if that has no elements either."""
    if 0 not in shape:
        shape = [0]
    if dtype == "bfloat16":
        return Array(np.zeros(shape, "float32"), dtype)
    return Array(np.zeros(shape, dtype), dtype)


def from_host(array: Array, device: str, needs_gradient: bool = False) -> Any:
    """Copy an array into a new tensor on a device."""
    if array.dtype == "bfloat16":
        data = to_bfloat16(array.data)
    else:
        data = np.array(array.data, order="C")
    return Tensor(value=data, place=place_named(device), zero_copy=False, stop_gradient=not needs_gradient)


def gradient_of(parameter: Tensor) -> Any:
    """Return a parameter's gradient, wherever it is kept, or None.

    Mixed precision may move the gradient to `main_grad`, and sharding stage 3 keeps a slice in `bw_storage`.
    """
    gradient = _gradient(parameter)
    if gradient is None:
        gradient = getattr(parameter, "main_grad", None)
    if gradient is None:
        gradient = getattr(parameter, "bw_storage", None)
    return gradient


def zero_gradient(parameter: Tensor, keep_buffer: bool) -> None:
    """Clear a parameter's gradient and its `main_grad`.

    With `keep_buffer`, a dense or distributed gradient keeps its memory and is filled with zeros. Paddle's own
    `clear_gradient(True)` would separate it from a fused buffer.
    """
    gradient = _gradient(parameter)
    main_gradient = getattr(parameter, "main_grad", None)
    if gradient is not None:
        if keep_buffer and (gradient.is_dense() or gradient.is_dist()):
            _fill_with_zeros(gradient)
        else:
            clear_gradient(parameter, False)
    if main_gradient is not None:
        _fill_with_zeros(main_gradient)


def _fill_with_zeros(tensor: Tensor) -> None:
    dense = dense_part(tensor)
    if dense is not None:
        overwrite(dense, paddle.zeros_like(dense))


@native.twin
def gradients_of(parameters: Sequence[Tensor]) -> list[Any]:
    """Return `gradient_of` for each parameter. This is faster when all gradients are in their usual place."""
    gradients = list(map(_gradient, parameters))
    if holds_only_tensors(gradients):
        return gradients
    return list(map(gradient_of, parameters))


@native.twin
def holds_only_tensors(values: Sequence[Any]) -> bool:
    """Return whether a list of tensors and Nones has no None. `None in values` would run Paddle's `==` on each."""
    return type(None) not in map(type, values)


def backward_from(roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
    """Run backward from several tensors, each with the gradient in `seeds`.

    Paddle 2.6 cannot start backward from two outputs of one op, so several roots are summed into one. Nor can it sum an
    empty tensor, such as the last result of `batch_norm`.
    """
    pairs = [(root, seed) for root, seed in zip(roots, seeds) if 0 not in root.shape]
    if len(roots) == 1 or not pairs:
        paddle.autograd.backward(list(roots), list(seeds))
        return
    with observing(current.observer.replace(on_op=None)):
        total = sum((root * seed).sum().astype(roots[0].dtype) for root, seed in pairs)
    paddle.autograd.backward([total])


# For native/tensors.c
native.share(
    Tensor=Tensor,
    has_memory=has_memory,
    inplace_version=_inplace_version,
    detach=detach,
    is_dense=Tensor.is_dense,
    is_contiguous=Tensor.is_contiguous,
    data_ptr=Tensor.data_ptr,
    element_size=Tensor.element_size,
    shape=Tensor.shape,
    dtype=Tensor.dtype,
    persistable=Tensor.persistable,
    stop_gradient=Tensor.stop_gradient,
    gradient=_gradient,
    gradient_of=gradient_of,
)

"""Reading, copying and moving Paddle tensors."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, Sequence

import numpy as np
import paddle
from paddle.base import core

from ..arrays import FLOAT_TYPES, Array, from_bfloat16, to_bfloat16
from ..errors import NoSuchDevice
from .lane import routed

Tensor = core.eager.Tensor
DTYPE_CLASSES = tuple(kind for kind in (core.VarDesc.VarType, getattr(core, "DataType", None)) if kind)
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
needs_no_gradient = attrgetter("stop_gradient")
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
    return getattr(getattr(core, "DataType", core.VarDesc.VarType), name.upper())


def is_float(tensor: Any) -> bool:
    return name_of_dtype(tensor.dtype) in FLOAT_TYPES


def is_defined(tensor: Any) -> bool:
    """False for the placeholders that some ops return. Most methods crash the process on those."""
    return has_memory(tensor) or (tensor.is_dense() and 0 in tensor.shape and len(tensor.shape) > 0)


def version(tensor: Any) -> int:
    """Rises with each in-place op on the tensor's memory."""
    return tensor._inplace_version() if tensor.is_dense() and has_memory(tensor) else 0


def storage(tensor: Any) -> int:
    """The same number for all views of one allocation; 0 where there is none."""
    return tensor.data_ptr() - tensor._offset() if tensor.is_dense() and has_memory(tensor) else 0


def dense_part(tensor: Any) -> Any:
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


def copy_of(tensor: Any) -> Any:
    """The same values in memory of their own, outside any graph."""
    alias = detach(tensor)
    return _clone(alias) if has_memory(alias) and alias.is_dense() else alias


def overwrite(tensor: Any, source: Any) -> None:
    _copy_into(detach(tensor), source, True)


def device_of(tensor: Any) -> str:
    """A name that `paddle.set_device` accepts."""
    return device_name(tensor.place)


def device_name(place: Any) -> str:
    name = str(place)[len("Place(") : -1]
    return "cpu" if name.endswith("pinned") or name.startswith("undefined") else name


def place_named(device: str) -> Any:
    return paddle.device._convert_to_place(device)


def checked_device(device: str) -> str:
    """The full name of a device that exists here."""
    available = ["cpu", *paddle.device.get_available_device(), *(paddle.device.get_available_custom_device() or ())]
    for name in (device, f"{device}:0"):
        if name in available:
            return name
    raise NoSuchDevice(f"there is no device {device!r} here; choose from {', '.join(dict.fromkeys(available))}")


@functools.lru_cache(maxsize=None)
def only_cpu_exists() -> bool:
    return not (core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type())


def to_host(tensor: Any) -> Array:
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


def gradient_of(parameter: Any) -> Any:
    """Some distributed and mixed-precision set-ups move the gradient to `main_grad`."""
    gradient = parameter._grad_ivar()
    return getattr(parameter, "main_grad", None) if gradient is None else gradient


def gradients_of(parameters: Sequence[Any]) -> list[Any]:
    gradients = list(map(Tensor._grad_ivar, parameters))
    return gradients if holds_only_tensors(gradients) else list(map(gradient_of, parameters))


def holds_only_tensors(items: Sequence[Any]) -> bool:
    """`None in items` would compare element by element, with Paddle's `==`."""
    return type(None) not in map(type, items)


def backward_from(roots: Sequence[Any], seeds: Sequence[Any]) -> None:
    """Paddle 2.6 cannot start backward from two outputs of one op, so several roots are summed into one."""
    if len(roots) == 1:
        return paddle.autograd.backward(list(roots), list(seeds))
    with routed(on_op=None):
        total = sum((root * seed).sum().astype(roots[0].dtype) for root, seed in zip(roots, seeds))
    return paddle.autograd.backward([total])


def allocate_bytes(size: int, gpu: int) -> Any:
    """Memory from Paddle's own pool, which costs no call to the driver."""
    return core.eager.ops.empty([size], paddle.uint8, core.CUDAPlace(gpu))

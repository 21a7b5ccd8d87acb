"""The form of a list of tensors. Weights, gradients and outputs have the same form step after step."""

from __future__ import annotations

from math import prod
from operator import attrgetter
from typing import Any, Sequence

from ..core.arrays import BF16, F16, F32, F64
from ..framework.tensors import Tensor, has_memory, name_of_dtype, only_cpu_exists, place_key

_KINDS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64, "complex64": F32, "complex128": F64}
_MAX_LENGTHS, _MAX_SIMILAR = 64, 5

_kinds_by_type: dict[tuple[type, int], int | None] = {}
_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")


def kind_of(tensor: Tensor) -> int | None:
    """None for a type that cannot be non-finite."""
    key = _key_of(tensor.dtype)
    if key not in _kinds_by_type:
        _kinds_by_type[key] = _KINDS.get(name_of_dtype(tensor.dtype))
    return _kinds_by_type[key]


def _key_of(dtype: Any) -> tuple[type, int]:
    """Several times faster than hashing it. Paddle 3's old IR has another enum, which uses the same numbers."""
    return type(dtype), int(dtype)


def real_strides(tensor: Tensor, width: int) -> tuple[list[int], list[int]]:
    """Shape and strides in real numbers of `width` bytes: a complex tensor gains an axis of two."""
    shape, strides = list(tensor.shape), list(tensor.get_strides())
    if tensor.element_size() == width:
        return shape, strides
    return [*shape, 2], [*(2 * stride for stride in strides), 1]


class Layout:
    """The sizes and types of some dense, contiguous tensors on one device."""

    def __init__(self, tensors: Sequence[Tensor], form: tuple) -> None:
        self.form = form
        self.sizes = [prod(tensor.shape) * tensor.element_size() for tensor in tensors]
        kinds = list(map(kind_of, tensors))
        self.kinds = [kind for kind in kinds if kind is not None]
        self.all_float = len(self.kinds) == len(kinds)
        self.plans: dict[str, Any] = {}  # what a scan has worked out from the above
        self.checked: Sequence[int] = ()  # the last addresses that were seen to be on the device


_layouts: dict[int, list[Layout]] = {}


def layout_of(tensors: Sequence[Tensor], place: str) -> tuple[Layout, Sequence[int]] | None:
    """The layout and the addresses; None if a tensor is empty, sparse, strided or elsewhere."""
    if not (tensors and all(map(Tensor.is_dense, tensors)) and all(map(has_memory, tensors))):
        return None
    addresses = tuple(map(Tensor.data_ptr, tensors))
    if not (all(addresses) and all(map(Tensor.is_contiguous, tensors))):
        return None
    form = (place, list(map(_key_of, map(_dtype_of, tensors))), list(map(_shape_of, tensors)))
    similar = _layouts.get(len(tensors), [])
    for layout in similar:
        if layout.form == form:
            break
    else:
        layout = Layout(tensors, form)
        if len(_layouts) > _MAX_LENGTHS:
            _layouts.clear()
        _layouts[len(tensors)] = [layout, *similar[:_MAX_SIMILAR]]
    if layout.checked != addresses:
        if 0 in layout.sizes or not (only_cpu_exists() or set(map(place_key, tensors)) == {place}):
            return None
        layout.checked = addresses
    return layout, addresses


def layout_to_copy(tensors: Sequence[Tensor], place: str) -> Layout | None:
    """Give the layout alone. Whoever copies must allocate first, and only then ask for the addresses."""
    found = layout_of(tensors, place)
    if found is None:
        return None
    return found[0]

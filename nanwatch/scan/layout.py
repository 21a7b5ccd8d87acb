"""The form of a list of tensors. Weights, gradients and outputs have the same form step after step."""

from __future__ import annotations

from math import prod
from operator import attrgetter
from typing import Any, Sequence

from ..framework.tensors import Tensor, name_of_dtype, needs_no_gradient, only_cpu_exists, place_key
from .readings import BF16, F16, F32, F64

_KINDS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64, "complex64": F32, "complex128": F64}
_MAX_LENGTHS, _MAX_SIMILAR = 64, 5

_kinds_by_dtype: dict[Any, int | None] = {}
_shape_of = attrgetter("shape")


def kind_of(tensor: Any) -> int | None:
    """None for a type that cannot be non-finite."""
    dtype = tensor.dtype
    try:
        return _kinds_by_dtype[dtype]
    except KeyError:
        return _kinds_by_dtype.setdefault(dtype, _KINDS.get(name_of_dtype(dtype)))


def real_strides(tensor: Any, width: int) -> tuple[list[int], list[int]]:
    """Shape and strides in real numbers of `width` bytes: a complex tensor gains an axis of two."""
    shape, strides = list(tensor.shape), list(tensor.get_strides())
    if tensor.element_size() == width:
        return shape, strides
    return [*shape, 2], [*(2 * stride for stride in strides), 1]


class Layout:
    """The sizes and types of some dense, contiguous tensors on one device."""

    def __init__(self, tensors: Sequence[Any], form: tuple) -> None:
        self.form = form
        self.sizes = [prod(tensor.shape) * tensor.element_size() for tensor in tensors]
        kinds = [F32 if form[1] and tensor.element_size() == 4 else kind_of(tensor) for tensor in tensors]
        self.kinds = [kind for kind in kinds if kind is not None]
        self.all_float = len(self.kinds) == len(kinds)
        self.plans: dict[str, Any] = {}  # what a scan has worked out from the above
        self.checked: Sequence[int] = ()  # the last addresses that were seen to be on the device


_layouts: dict[int, list[Layout]] = {}


def layout_of(tensors: Sequence[Any], place: str, floats: bool = False) -> tuple[Layout, Sequence[int]] | None:
    """The layout and the addresses; None if a tensor is empty, sparse, strided or elsewhere.

    `floats` promises floating-point tensors, whose type then follows from their width.
    """
    addresses = tuple(map(Tensor.data_ptr, tensors))
    if not (addresses and all(addresses) and all(map(Tensor.is_contiguous, tensors))):
        return None
    widths, floats = list(map(Tensor.element_size, tensors)), floats or not any(map(needs_no_gradient, tensors))
    usual = floats and widths.count(4) == len(widths)
    dtypes = None if usual else [tensor.dtype for tensor, width in zip(tensors, widths) if width != 4 or not floats]
    form = (place, floats, widths, dtypes, list(map(_shape_of, tensors)))
    similar = _layouts.get(len(widths), [])
    for layout in similar:
        if layout.form == form:
            break
    else:
        layout = Layout(tensors, form)
        if len(_layouts) > _MAX_LENGTHS:
            _layouts.clear()
        _layouts[len(widths)] = [layout, *similar[:_MAX_SIMILAR]]
    if layout.checked != addresses:
        if 0 in layout.sizes or not (only_cpu_exists() or set(map(place_key, tensors)) == {place}):
            return None
        layout.checked = addresses
    return layout, addresses

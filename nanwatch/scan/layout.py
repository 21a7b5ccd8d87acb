"""Describes the sizes and types of a list of tensors.

Weights, gradients and outputs have the same sizes and types in every step, so the work of planning a scan is done once.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable, Sequence, TypeVar

from ..core.arrays import BF16, F16, F32, F64
from ..framework.tensors import Tensor, has_memory, name_of_dtype, only_cpu_exists, place_key, size_of

_Plan = TypeVar("_Plan")
_Layout = TypeVar("_Layout", bound="Layout")

_KINDS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64, "complex64": F32, "complex128": F64}
_MAX_LENGTHS = 64  # layouts are cached for about this many different numbers of tensors
_MAX_OLDER_LAYOUTS = 5  # kept beside the newest layout that has the same number of tensors

_kinds_by_dtype: dict[tuple[type, int], int | None] = {}
_layouts: dict[tuple[type, str, int], list[Any]] = {}  # by their class, place and number of tensors, newest first
_shape_of = attrgetter("shape")
_dtype_of = attrgetter("dtype")


def kind_of(tensor: Tensor) -> int | None:
    """Return the floating-point format of the tensor's numbers, or None for a type that cannot be non-finite."""
    key = _key_of(tensor.dtype)
    if key not in _kinds_by_dtype:
        _kinds_by_dtype[key] = _KINDS.get(name_of_dtype(tensor.dtype))
    return _kinds_by_dtype[key]


def _key_of(dtype: Any) -> tuple[type, int]:
    """Return a key for the dtype that is several times faster to hash than the dtype itself.

    The class is part of the key, because Paddle 3's old IR has another enum that uses the same numbers.
    """
    return type(dtype), int(dtype)


def real_strides(tensor: Tensor, width: int) -> tuple[list[int], list[int]]:
    """Return the shape and the strides, counted in real numbers of `width` bytes.

    A complex tensor gains a last axis of length two.
    """
    shape = list(tensor.shape)
    strides = list(tensor.get_strides())
    if tensor.element_size() == width:
        return shape, strides
    doubled = [2 * stride for stride in strides]
    return [*shape, 2], [*doubled, 1]


class Layout:
    """Holds the sizes of some dense, contiguous tensors on one device, and the plans made from those.

    That is all that a copy needs.
    """

    def __init__(self, tensors: Sequence[Tensor], place: str) -> None:
        self.signature = self.signature_of(tensors)
        self.sizes = list(map(size_of, tensors))  # in bytes
        self._place = place
        self._plans: dict[Callable[..., Any], Any] = {}
        self._checked_addresses: Sequence[int] = ()  # the last ones that were seen to be on the device

    @staticmethod
    def signature_of(tensors: Sequence[Tensor]) -> Any:
        """Return a value that is equal for all the lists of tensors that have the same layout."""
        return list(map(size_of, tensors))

    def plan(self, make_plan: Callable[..., _Plan], *args: Any) -> _Plan:
        """Return `make_plan(self, *args)`, which is called only the first time."""
        if make_plan not in self._plans:
            self._plans[make_plan] = make_plan(self, *args)
        return self._plans[make_plan]

    def can_read(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> bool:
        """Return whether all the tensors have elements and are on the layout's device."""
        if addresses == self._checked_addresses:
            return True
        if 0 in self.sizes:
            return False
        if not only_cpu_exists() and set(map(place_key, tensors)) != {self._place}:
            return False
        self._checked_addresses = addresses
        return True


class TypedLayout(Layout):
    """Holds the types too, for a scan. Paddle takes longer to tell a tensor's type than all the rest."""

    def __init__(self, tensors: Sequence[Tensor], place: str) -> None:
        super().__init__(tensors, place)
        kinds = [kind_of(tensor) for tensor in tensors]
        self.kinds = [kind for kind in kinds if kind is not None]
        self.all_float = len(self.kinds) == len(kinds)

    @staticmethod
    def signature_of(tensors: Sequence[Tensor]) -> Any:
        dtypes = map(_dtype_of, tensors)
        dtype_keys = list(map(_key_of, dtypes))
        shapes = list(map(_shape_of, tensors))
        return dtype_keys, shapes


def layout_to_scan(tensors: Sequence[Tensor], place: str) -> tuple[TypedLayout, Sequence[int]] | None:
    """Return the tensors' layout and addresses, or None if one of them is empty, sparse, strided or not at `place`."""
    return _find_layout(TypedLayout, tensors, place)


def layout_to_copy(tensors: Sequence[Tensor], place: str) -> Layout | None:
    """Do as `layout_to_scan`, but without the types and the addresses.

    An allocation may move a tensor, so the caller must allocate first, and only then ask for the addresses.
    """
    found = _find_layout(Layout, tensors, place)
    if found is None:
        return None
    layout, _ = found
    return layout


def _find_layout(cls: type[_Layout], tensors: Sequence[Tensor], place: str) -> tuple[_Layout, Sequence[int]] | None:
    if not tensors:
        return None
    if not all(map(Tensor.is_dense, tensors)) or not all(map(has_memory, tensors)):
        return None
    addresses = tuple(map(Tensor.data_ptr, tensors))
    if not all(addresses) or not all(map(Tensor.is_contiguous, tensors)):
        return None
    layout = _cached_layout(cls, tensors, place)
    if not layout.can_read(tensors, addresses):
        return None
    return layout, addresses


def _cached_layout(cls: type[_Layout], tensors: Sequence[Tensor], place: str) -> _Layout:
    """Find the tensors' layout in the cache, or add it."""
    key = (cls, place, len(tensors))
    signature = cls.signature_of(tensors)
    older = _layouts.get(key, [])
    for layout in older:
        if layout.signature == signature:
            return layout

    layout = cls(tensors, place)
    if len(_layouts) > _MAX_LENGTHS:
        _layouts.clear()
    _layouts[key] = [layout, *older[:_MAX_OLDER_LAYOUTS]]
    return layout

"""Saves and restores the attributes of custom layers, which are those that are not Paddle's own."""

from __future__ import annotations

import weakref
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ..core import objects
from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.tensors import Tensor

_MAX_BUFFER_BYTES = 1 << 20  # a larger buffer is not held: if `forward` replaced it, both tensors would stay alive
_MAX_CONTAINER_LENGTH = 256  # a longer container is a vocabulary or a log
_NUMBERS = (int, float, np.number, np.ndarray)


class SavedAttributes:
    """Holds what some custom layers had bound to their attributes and buffers, and what their containers held.

    An undo restores the buffers, since those are in a checkpoint, and the numbers that have become non-finite.
    A replay needs all the attributes.
    """

    def __init__(self, custom_layers: Sequence[Layer], containers: Sequence[tuple[weakref.ref[Layer], str]]) -> None:
        # `_attributes` and `_buffers` are the layers' own dicts. Most layers have no buffers, and get no copy of them.
        self._attributes: list[Any] = list(map(vars, custom_layers))
        self._earlier_attributes = list(map(dict.copy, self._attributes))
        self._buffers = list(map(layers.buffers_of, custom_layers))
        self._earlier_buffers = {id(buffers): _Bindings.of(buffers) for buffers in self._buffers if buffers}
        self._container_restores = _save_containers(containers)

    def restore_attributes(self) -> None:
        for attributes, earlier in zip(self._attributes, self._earlier_attributes):
            objects.restore_mapping(attributes, earlier)
        for restore in self._container_restores:
            restore()

    def restore_harmed_numbers(self) -> None:
        """Put back each number or array that has been replaced by a non-finite one, such as a running mean."""
        for attributes, earlier in zip(self._attributes, self._earlier_attributes):
            for name, before in earlier.items():
                now = attributes.get(name)
                if now is not before and isinstance(before, _NUMBERS) and _is_non_finite(now):
                    attributes[name] = before

    def restore_buffers(self) -> None:
        for buffers in self._buffers:
            earlier = self._earlier_buffers.get(id(buffers), _NO_BINDINGS)
            earlier.restore(buffers)


class _Bindings(NamedTuple):
    """Holds the names of one layer's buffers, and the tensors of the small ones."""

    names: frozenset[str]
    small: Mapping[str, Tensor]

    @classmethod
    def of(cls, buffers: dict[str, Tensor]) -> _Bindings:
        small = {}
        for name, tensor in buffers.items():
            if tensor is None or tensors.size_of(tensor) <= _MAX_BUFFER_BYTES:
                small[name] = tensor
        return cls(frozenset(buffers), small)

    def restore(self, buffers: dict[str, Tensor]) -> None:
        """Remove the buffers that are new, and bind the small ones to their earlier tensors."""
        for name in set(buffers) - self.names:
            del buffers[name]
        buffers.update(self.small)


_NO_BINDINGS = _Bindings(frozenset(), {})


def _is_non_finite(value: Any) -> bool:
    if not isinstance(value, _NUMBERS):
        return False
    array = np.asarray(value)
    return array.dtype.kind == "f" and not np.isfinite(array).all()


def _save_containers(containers: Sequence[tuple[weakref.ref[Layer], str]]) -> list[objects.Restore]:
    """Save each named container or random generator, and return the functions that put it back."""
    restores = []
    for ref, name in containers:
        layer = ref()
        if layer is None:
            continue
        value = vars(layer).get(name)
        if isinstance(value, objects.CONTAINERS) and len(value) > _MAX_CONTAINER_LENGTH:
            continue
        restore = objects.saved(value)
        if restore is not None:
            restores.append(restore)
    return restores

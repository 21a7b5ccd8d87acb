"""Copies of what a forward pass changes: to replay a step from, to undo it, and to undo the replay."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any, Iterable, Iterator

from ..framework import layers, tensors
from ..framework.lane import unobserved
from ..scan.sheet import Sheet
from .inventory import Inventory, Item, size_of

_STASH_BYTES = 1 << 20  # holding a larger tensor that forward stashed on a layer would double its memory


class Snapshot:
    """The state of `layer` and all below it, from just before a call."""

    def __init__(self, subject: Any, layer: Any, sheet: Sheet | None, training: bool) -> None:
        scope = subject.inventory.scope_of(layer)
        self.subject, self.owner = subject, (subject, id(layer))
        self._attributes = []
        self._bindings = []
        self.shape = 0  # changes when a layer gains or loses a tensor
        for ref in scope.authored:
            inner = ref()
            if inner is not None:
                self._attributes.append((ref, vars(inner).copy()))
                buffers = layers.buffers_of(inner)
                self.shape += len(layers.parameters_of(inner))
                if buffers:
                    held = {key: held for key, held in buffers.items() if held is None or size_of(held) <= _STASH_BYTES}
                    self._bindings.append((buffers, held, set(buffers)))
                    self.shape += sum(tensor is not None for tensor in buffers.values())
        self._items: list[Item] = scope.copied if training or self._bindings else []
        self._tensors = [item.shelf.get(item.key) for item in self._items]
        usable = [tensor for tensor in self._tensors if tensor is not None and tensors.has_memory(tensor)]
        self._restore = sheet.save(usable) if usable and sheet else None

    def rewind_attributes(self) -> None:
        for ref, attributes in self._attributes:
            layer = ref()
            if layer is not None:
                _refill(vars(layer), attributes)

    def rewind_state(self) -> None:
        for buffers, held, keys in self._bindings:
            for key in set(buffers) - keys:
                del buffers[key]
            buffers.update(held)
        for item, tensor in zip(self._items, self._tensors):
            if item.key in item.shelf and tensor is not None:
                item.shelf[item.key] = tensor
        if self._restore:
            with unobserved():
                self._restore()


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(content)


@contextlib.contextmanager
def shelter(inventories: Iterable[Inventory]) -> Iterator[None]:
    """Whatever running these models does to their attributes, buffers and running statistics is undone afterwards."""
    containers: list[tuple[Any, Any]] = []
    values: list[tuple[Any, Any]] = []
    with unobserved():
        for inventory in inventories:
            for layer in (info.ref() for info in inventory.layers.values()):
                if layer is not None:
                    nested = [
                        value for _, value in layers.own_attributes(layer) if type(value) in (list, dict, set, deque)
                    ]
                    shelves = [vars(layer), layers.buffers_of(layer), layers.parameters_of(layer)]
                    containers += [(container, container.copy()) for container in shelves + nested]
            present = (item.fetch() for item in inventory.copied)
            values += [
                (tensor, tensors.copy_of(tensor)) for tensor in present if tensor is not None and size_of(tensor)
            ]
    try:
        yield
    finally:
        for container, content in containers:
            _refill(container, content)
        with unobserved():
            for tensor, copy in values:
                if tensor.shape == copy.shape:
                    tensors.overwrite(tensor, copy)

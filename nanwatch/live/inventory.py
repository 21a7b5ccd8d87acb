"""A watched model's layers and tensors. Nothing is stored on the model, so it copies and pickles as before."""

from __future__ import annotations

import operator
import weakref
from itertools import compress
from math import prod
from typing import Any, Iterable, NamedTuple

from paddle import nn

from ..framework import layers, tensors

# The output of these is finite whenever their input is, so scanning it would show nothing new.
_HARMLESS = frozenset(
    {nn.ReLU, nn.ReLU6, nn.MaxPool1D, nn.MaxPool2D, nn.MaxPool3D, nn.Flatten, nn.Identity, nn.Dropout}
)
_CONVOLUTIONS = frozenset({nn.Conv1D, nn.Conv2D, nn.Conv3D})
_BATCH_NORMS = frozenset({nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D})

_STATISTIC_BYTES = 64 << 10  # BatchNorm's statistics are frozen parameters; a larger frozen one is taken for a weight
_COPY_BYTES = 4 << 20  # state is copied each step up to this much, or a hundredth of the weights if that is more


def size_of(tensor: Any) -> int:
    return prod(tensor.shape) * tensor.element_size() if tensors.has_memory(tensor) else 0


class LayerInfo:
    __slots__ = ("column", "feeds_norm", "is_conv", "is_norm", "name", "now", "ref", "scanned", "subject")

    def __init__(self, name: str, layer: Any, subject: Any) -> None:
        self.name, self.ref, self.subject = name, weakref.ref(layer), subject
        self.column = 0
        self.now: Any = None  # the journal's words for what is running
        self.scanned = type(layer) not in _HARMLESS
        self.is_norm = type(layer) in _BATCH_NORMS
        self.is_conv = type(layer) in _CONVOLUTIONS
        self.feeds_norm = False  # its output goes straight into a BatchNorm, which cannot hide a non-finite value


class Item(NamedTuple):
    """A tensor by where it is kept, since the attribute may be bound to another one later."""

    name: str
    layer: LayerInfo
    shelf: dict
    key: str
    is_buffer: bool

    def fetch(self) -> Any:
        return self.shelf.get(self.key)


class Scope(NamedTuple):
    """What a call of one layer can change."""

    copied: list[Item]
    authored: list[weakref.ref]  # layers that are not Paddle's own, and so may keep state in attributes


class Inventory:
    def __init__(self, model: Any, subject: Any) -> None:
        self.model = weakref.ref(model)
        self.layers: dict[int, LayerInfo] = {}
        self._subject = subject
        self._outside: dict[str, Any] = {}
        self.refresh()

    def refresh(self) -> None:
        model, known = self.model(), self.layers
        self.layers = {}
        self._scopes: dict[int, Scope] = {}
        self.parameters: list[Item] = []
        self.buffers: list[Item] = []
        self.state: list[Item] = []  # what forward may change, and a checkpoint holds
        seen: set[int] = set()
        for name, layer, prefix in layers.all_layers(model) if model is not None else ():
            info = known.get(id(layer))
            if info is None or info.ref() is not layer or info.name != name:
                info = LayerInfo(name, layer, self._subject)
            self.layers[id(layer)] = info
            self._add_tensors(layer, info, prefix + "." * bool(prefix), seen)
        root = self.layers.get(id(model))
        if root:
            root.scanned = True
            outside = [name for name, tensor in self._outside.items() if id(tensor) not in seen]
            self.parameters += [Item(name, root, self._outside, name, False) for name in outside]
        self.tensor_ids = {id(item.fetch()) for item in self.parameters + self.state}
        self._shelves, self._keys = [item.shelf for item in self.parameters], [item.key for item in self.parameters]
        self._choose_copies()

    def trainable(self) -> tuple[list[Item], list[Any]]:
        """The parameters that now take gradients. This runs twice a step, so its loops are all in C."""
        items, found = self.parameters, list(map(dict.get, self._shelves, self._keys))
        try:
            frozen = list(map(tensors.needs_no_gradient, found))
        except AttributeError:  # one has been removed
            frozen = [tensor is None or tensor.stop_gradient for tensor in found]
        if True not in frozen:
            return items, found
        chosen = list(map(operator.not_, frozen))
        return list(compress(items, chosen)), list(compress(found, chosen))

    def _add_tensors(self, layer: Any, info: LayerInfo, prefix: str, seen: set[int]) -> None:
        for shelf, is_buffer in ((layers.parameters_of(layer), False), (layers.buffers_of(layer), True)):
            for key, tensor in shelf.items():
                if not isinstance(tensor, tensors.Tensor) or id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                item = Item(prefix + key, info, shelf, key, is_buffer)
                is_float = tensors.is_float(tensor)
                if is_buffer:
                    self.buffers.append(item)
                elif is_float:
                    self.parameters.append(item)
                is_statistic = tensor.stop_gradient and size_of(tensor) <= _STATISTIC_BYTES
                if is_float and (layers.is_saved_buffer(layer, key) if is_buffer else is_statistic):
                    self.state.append(item)

    def _choose_copies(self) -> None:
        room = max(_COPY_BYTES, sum(size_of(item.fetch()) for item in self.parameters) // 100)
        kept = {item.name for item in self.state}
        candidates = self.state + [item for item in self.buffers if item.name not in kept and item.fetch().is_leaf]
        self.copied: list[Item] = []
        for item in sorted(candidates, key=lambda item: (item.name not in kept, size_of(item.fetch()))):
            size = size_of(item.fetch())
            if 0 < size <= room and item.fetch().is_dense():
                room -= size
                self.copied.append(item)

    def adopt(self, parameters: Iterable[Any]) -> None:
        """Also watch what an optimizer trains beside the model, such as a loss's own weights."""
        new = {p.name: p for p in parameters if id(p) not in self.tensor_ids and tensors.is_float(p)}
        if new:
            self._outside.update(new)
            self.refresh()

    def scope_of(self, layer: Any) -> Scope:
        scope = self._scopes.get(id(layer))
        if scope is None:
            inside = [inner for _, inner, _ in layers.all_layers(layer)]
            infos = {self.layers.get(id(inner)) for inner in inside}
            authored = [weakref.ref(inner) for inner in inside if not layers.is_builtin(inner)]
            scope = self._scopes[id(layer)] = Scope([item for item in self.copied if item.layer in infos], authored)
        return scope

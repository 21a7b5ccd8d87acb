"""A watched model's layers and tensors. Nothing is stored on the model, so it copies and pickles as before."""

from __future__ import annotations

import math
import threading
import weakref
from itertools import chain
from typing import Any, Iterable, NamedTuple, Sequence

from paddle import nn

from ..core.objects import CONTAINERS, GENERATORS
from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.tensors import Tensor, size_of
from ..storage.journal import PASS, STEP

# The output of these is finite whenever their input is, so scanning it would show nothing new.
_HARMLESS = frozenset(
    {nn.ReLU, nn.ReLU6, nn.MaxPool1D, nn.MaxPool2D, nn.MaxPool3D, nn.Flatten, nn.Identity, nn.Dropout}
)
_CONVOLUTIONS = frozenset({nn.Conv1D, nn.Conv2D, nn.Conv3D})
_BATCH_NORMS = frozenset({nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D})
# The output of these is non-finite whenever their input is, unless a program has replaced Paddle's `forward`.
_GUARDS = _BATCH_NORMS | {nn.Linear}
_GUARDING_FORWARDS = [cls.forward for cls in _GUARDS if layers.has_builtin_forward(cls)]

_DOUBTS_FOR_A_LOOK = 64
_STATISTIC_BYTES = 64 << 10  # BatchNorm's statistics are frozen parameters; a larger frozen one is taken for a weight
_COPY_BYTES = 4 << 20  # state is copied at each call up to this much, or a hundredth of the weights if that is more


class LayerInfo:
    """What the hot path needs to know of one layer."""

    __slots__ = ("column", "inventory", "is_guarded", "is_scanned", "may_guard", "name", "ref")

    def __init__(self, name: str, layer: Layer, inventory: Inventory) -> None:
        self.name, self.ref, self.inventory = name, weakref.ref(layer), inventory
        self.column = inventory.column_of(name)
        self.is_scanned = inventory.scans_layers and type(layer) not in _HARMLESS
        self.may_guard = self.is_scanned and type(layer) in _GUARDS  # until it is called
        self.is_guarded = False  # its output is expected to go straight into a guard, so its scan waits to see

    def guard(self, earlier: LayerInfo) -> None:
        """This layer has been given the other's output. A norm hides its size too, so it guards only a convolution."""
        earlier.is_guarded = type(self.ref()) is nn.Linear or type(earlier.ref()) in _CONVOLUTIONS

    def shows_bad_input(self) -> bool:
        """Whether the scan of its next output would. A hook or another `forward` may take a NaN out on the way."""
        layer = self.ref()
        if layer is None or not self.is_scanned or layers.has_hooks(layer):
            return False
        return getattr(layer.forward, "__func__", None) in _GUARDING_FORWARDS


class TensorSlot(NamedTuple):
    """A parameter or buffer by where it is kept, since the attribute may be bound to another tensor later."""

    name: str
    layer: LayerInfo
    holder: dict[str, Tensor]
    key: str
    is_buffer: bool
    is_state: bool  # forward may change it, and a checkpoint holds it

    def fetch(self) -> Tensor:
        return self.holder.get(self.key)

    @property
    def is_running_statistic(self) -> bool:
        """Whether it is the mean or the variance that one of Paddle's batch norms keeps."""
        return self.is_state and self.key in ("_mean", "_variance")


class Scope:
    """One layer and all below it: what a call of it can change, and how to tell that it has changed shape."""

    def __init__(self, layer: Layer, inventory: Inventory) -> None:
        inside = [each.layer for each in layers.all_layers(layer)]
        infos = {inventory.layers.get(id(each)) for each in inside}
        self._refs = list(map(weakref.ref, inside))
        self._outline, self._changes, self._doubts = self._present_outline(), layers.Structure.changes, 0
        self.copied = [slot for slot in inventory.copied if slot.layer in infos]
        self._has_buffers = any(slot.is_buffer for slot in self.copied)
        self._stateful = list({slot.layer: slot.layer.ref for slot in self.copied}.values())
        # Layers that are not Paddle's own may keep state in their attributes, and in the containers among those.
        authored = [each for each in inside if not layers.is_builtin(each)]
        self._authored = list(map(weakref.ref, authored))
        self.containers = [(weakref.ref(each), name) for each in authored for name in _mutable_attributes(each)]

    def authored(self) -> list[Layer]:
        return [layer for layer in map(weakref.ref.__call__, self._authored) if layer is not None]

    def may_change(self) -> bool:
        """Whether a call could now write to what is copied."""
        return self._has_buffers or any(getattr(ref(), "training", False) for ref in self._stateful)

    def _present_outline(self) -> tuple[list[int], list[int]] | None:
        inside = list(map(weakref.ref.__call__, self._refs))
        if None in inside:
            return None
        holders = chain(map(layers.sublayers_of, inside), map(layers.parameters_of, inside))
        buffers = chain.from_iterable(map(dict.values, map(layers.buffers_of, inside)))
        return list(map(id, chain.from_iterable(map(dict.values, holders)))), list(map(id, map(type, buffers)))

    def is_stale(self, surely: bool) -> bool:
        """Paddle's private containers can be edited unseen, so now and then it looks though it has seen no change."""
        self._doubts += 1
        if self._changes == layers.Structure.changes and self._doubts < _DOUBTS_FOR_A_LOOK and not surely:
            return False
        self._changes, self._doubts = layers.Structure.changes, 0
        return self._present_outline() != self._outline


def _mutable_attributes(layer: Layer) -> list[str]:
    return [name for name, value in layers.own_attributes(layer).items() if isinstance(value, CONTAINERS + GENERATORS)]


class Inventory:
    """The layers and tensors of one model, and what the recorder has learned of its habits."""

    __slots__ = ("__dict__", "__weakref__", "now", "scans_layers")  # the compiled core reads these

    def __init__(self, model: Layer, scans_layers: bool = False) -> None:
        self.model = weakref.ref(model)
        self.scans_layers = scans_layers
        names = dict.fromkeys(each.name for each in layers.all_layers(model))
        self.columns = {name: column for column, name in enumerate(names)}  # the journal's, fixed from the start
        self.now: Any = [0] * 4  # the journal's words for what is running
        self.calls = 0
        self.trains_in: int | None = None  # the thread of its last training call, until a backward follows
        self.first_call_at = math.inf  # on the tape's clock
        self.written: set[str] = set()  # the buffers that the program has changed under the watch
        self.writes_to_inputs = False
        self.layers: dict[int, LayerInfo] = {}  # by the id of the layer
        self._adopted: dict[str, Tensor] = {}
        self.refresh()

    @property
    def was_called_elsewhere(self) -> bool:
        """Each thread has a tape of its own, so this one's shows nothing of that call."""
        return self.trains_in not in (None, threading.get_ident())

    def report_to(self, now: Any) -> None:
        """Write what is running into `now`, which holds the words of `Journal.now`."""
        self.now = now

    def note_pass(self, step: int, running: int) -> None:
        """Write the step and the pass that is running into the journal, for a post-mortem."""
        self.now[STEP] = step
        self.now[PASS] = running

    def note_backward(self) -> None:
        """Note that a backward has followed the last training call."""
        self.trains_in = None

    def column_of(self, name: str) -> int:
        """A layer added after the watch began shares the column of its nearest older parent."""
        while name not in self.columns:
            name = name.rpartition(".")[0]
        return self.columns[name]

    def refresh(self) -> None:
        model, known = self.model(), self.layers
        self.layers = {}
        self._scopes: dict[int, Scope] = {}
        slots: dict[int, TensorSlot] = {}
        for name, layer, path in layers.all_layers(model) if model is not None else ():
            info = known.get(id(layer))
            if info is None or info.ref() is not layer or info.name != name:
                info = LayerInfo(name, layer, self)
            self.layers[id(layer)] = info
            for slot in _slots_of(layer, info, path):
                slots.setdefault(id(slot.fetch()), slot)
        if model is not None:
            for name, tensor in self._adopted.items():
                slots.setdefault(
                    id(tensor), TensorSlot(name, self.layers[id(model)], self._adopted, name, False, False)
                )
        self.slots = list(slots.values())
        self.parameters = [slot for slot in self.slots if not slot.is_buffer]
        self.state = [slot for slot in self.slots if slot.is_state]
        self.copy_limit = max(_COPY_BYTES, sum(size_of(slot.fetch()) for slot in self.parameters) // 100)
        self.copied = self._choose_copies()
        if model is not None:
            self.scope_of(model)

    def _choose_copies(self) -> list[TensorSlot]:
        """State first, then other buffers; small before large."""
        candidates = [slot for slot in self.slots if slot.is_state or (slot.is_buffer and slot.fetch().is_leaf)]
        chosen, room = [], self.copy_limit
        for slot in sorted(candidates, key=lambda slot: (not slot.is_state, size_of(slot.fetch()))):
            size = size_of(slot.fetch())
            if 0 < size <= room:
                room -= size
                chosen.append(slot)
        return chosen

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """From the next refresh, also watch what an optimizer trains beside the model, such as a loss's own weights."""
        self._adopted.update({each.name: each for each in parameters if tensors.is_float(each)})

    def scope_of(self, layer: Layer) -> Scope:
        scope = self._scopes.get(id(layer))
        if scope is None:
            scope = self._scopes[id(layer)] = Scope(layer, self)
        return scope

    def trainable(self) -> tuple[Sequence[TensorSlot], list[Tensor]]:
        """The parameters that now take gradients."""
        return trainable_among(self.parameters)


def _slots_of(layer: Layer, info: LayerInfo, path: str) -> Iterable[TensorSlot]:
    prefix = f"{path}." if path else ""
    parameters, buffers = layers.parameters_of(layer), layers.buffers_of(layer)
    for key, tensor in parameters.items():
        if isinstance(tensor, Tensor) and tensors.is_float(tensor):
            is_statistic = tensor.stop_gradient and size_of(tensor) <= _STATISTIC_BYTES
            yield TensorSlot(prefix + key, info, parameters, key, False, is_statistic)
    for key, tensor in buffers.items():
        if isinstance(tensor, Tensor):
            yield TensorSlot(prefix + key, info, buffers, key, True, layers.is_saved_buffer(layer, key))


def bound_tensors(slots: Iterable[TensorSlot]) -> tuple[list[TensorSlot], list[Tensor]]:
    """Those of the items that are bound to a tensor now, and their tensors."""
    bound, found = [], []
    for slot in slots:
        tensor = slot.holder.get(slot.key)
        if tensor is not None:
            bound.append(slot)
            found.append(tensor)
    return bound, found


def trainable_among(slots: Iterable[TensorSlot]) -> tuple[list[TensorSlot], list[Tensor]]:
    """Like `bound_tensors`, for the tensors that now take gradients."""
    chosen, found = [], []
    for slot in slots:
        tensor = slot.holder.get(slot.key)
        if tensor is not None and not tensor.stop_gradient:
            chosen.append(slot)
            found.append(tensor)
    return chosen, found

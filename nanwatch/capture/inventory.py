"""Lists a model's layers and tensors. Nothing is stored on the model, so it copies and pickles as before."""

from __future__ import annotations

import math
import threading
import weakref
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from paddle import nn

from ..core.objects import CONTAINERS, GENERATORS
from ..core.threads import this_thread
from ..framework import layers, tensors
from ..framework.layers import Layer
from ..framework.tensors import Tensor, size_of
from ..storage.journal import EVALUATION, FORWARD, IDLE, LAYER, PASS, STEP
from .structure import StructureCheck

# The output of these is finite whenever their input is, so scanning it would show nothing new.
_HARMLESS = frozenset(
    {nn.ReLU, nn.ReLU6, nn.MaxPool1D, nn.MaxPool2D, nn.MaxPool3D, nn.Flatten, nn.Identity, nn.Dropout}
)
_CONVOLUTIONS = frozenset({nn.Conv1D, nn.Conv2D, nn.Conv3D})
_BATCH_NORMS = frozenset({nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D})
# The output of these is non-finite whenever their input is, unless a program has replaced Paddle's `forward`. The scan
# of their output thus covers their input: a GPU reads the input only if the output is non-finite.
_COVERING = _BATCH_NORMS | {nn.Linear}
_COVERING_FORWARDS = [cls.forward for cls in _COVERING if layers.has_builtin_forward(cls)]

# BatchNorm's statistics are frozen parameters. A frozen parameter that is larger than this is taken for a weight.
_STATISTIC_BYTES = 64 << 10
# State is copied at each call up to this size, or up to a hundredth of the weights if that is more.
_COPY_BYTES = 4 << 20
_WEIGHT_BYTES_PER_COPIED_BYTE = 100

_JOURNAL_WORDS = 4
_NO_LAYER = -1


class LayerInfo:
    """Holds what the hot path needs to know about one layer."""

    __slots__ = ("column", "inventory", "is_covered", "is_scanned", "may_cover", "name", "ref")

    def __init__(self, name: str, layer: Layer, inventory: Inventory) -> None:
        self.name = name
        self.ref = weakref.ref(layer)
        self.inventory = inventory
        self.column = inventory.column_of(name)
        self.is_scanned = inventory.scans_layers and type(layer) not in _HARMLESS
        # Whether it is of a kind that covers its input, and has not been called yet.
        self.may_cover = self.is_scanned and type(layer) in _COVERING
        # Whether its output is expected to go straight into a layer that covers it. Its scan is then deferred.
        self.is_covered = False

    def note_first_call(self, producer: LayerInfo | None) -> None:
        """Note the first call of a layer that may cover its input. `producer` is the layer that gave that input.

        A norm also hides how large its input was, so it covers only a convolution.
        """
        self.may_cover = False
        if producer is not None:
            producer.is_covered = type(self.ref()) is nn.Linear or type(producer.ref()) in _CONVOLUTIONS

    def shows_bad_input(self) -> bool:
        """Return whether a non-finite input would show in the scan of the layer's next output.

        A hook or another `forward` may remove a NaN on the way.
        """
        layer = self.ref()
        if layer is None or not self.is_scanned or layers.has_hooks(layer):
            return False
        return getattr(layer.forward, "__func__", None) in _COVERING_FORWARDS


class TensorSlot(NamedTuple):
    """Names a parameter or buffer by where it is kept, since the attribute may be bound to another tensor later."""

    name: str
    layer: LayerInfo
    holder: dict[str, Tensor]  # the layer's own dict of parameters or of buffers
    key: str
    is_buffer: bool
    is_state: bool  # forward may change it, and a checkpoint holds it

    def fetch(self) -> Tensor:
        """Return the tensor that the slot is bound to now, or None if there is none."""
        return self.holder.get(self.key)

    def bind(self, tensor: Tensor) -> None:
        """Bind the slot to the tensor, without going through the layer's `__setattr__`."""
        self.holder[self.key] = tensor

    @property
    def exists(self) -> bool:
        """Return whether the layer still has this attribute."""
        return self.key in self.holder

    @property
    def is_running_statistic(self) -> bool:
        """Return whether it is the mean or the variance that one of Paddle's batch norms keeps."""
        return self.is_state and self.key in ("_mean", "_variance")


class Scope:
    """Knows what a call of one layer can change, in that layer and in all below it."""

    def __init__(self, layer: Layer, inventory: Inventory) -> None:
        members = [named.layer for named in layers.all_layers(layer)]
        self._members = [weakref.ref(member) for member in members]
        self._structure = StructureCheck(members)

        infos = [inventory.layers.get(id(member)) for member in members]
        self.state = _slots_in(infos, inventory.state_by_layer)
        self.copied_slots = _slots_in(infos, inventory.copied_slots_by_layer)
        self._has_buffers = any(slot.is_buffer for slot in self.copied_slots)
        owners = dict.fromkeys(slot.layer for slot in self.copied_slots)
        self._layers_with_state = [info.ref for info in owners]

        # A custom layer, which is one that is not Paddle's own, may keep state in its attributes and their containers.
        custom = [member for member in members if not layers.is_builtin(member)]
        self._custom_layers = [weakref.ref(member) for member in custom]
        self.containers: list[tuple[weakref.ref[Layer], str]] = []  # each is a layer and the name of its attribute
        for member in custom:
            for name in _mutable_attributes(member):
                self.containers.append((weakref.ref(member), name))

    def custom_layers(self) -> list[Layer]:
        """List the layers that are not Paddle's own, and that still exist."""
        found = map(weakref.ref.__call__, self._custom_layers)
        return [layer for layer in found if layer is not None]

    def may_change(self) -> bool:
        """Return whether a call could now write to the slots that are copied."""
        return self._has_buffers or any(getattr(ref(), "training", False) for ref in self._layers_with_state)

    def modes(self) -> list[bool]:
        """List whether each layer is in training mode. They may differ, as with a frozen BatchNorm."""
        return [getattr(ref(), "training", False) for ref in self._members]

    def set_modes(self, modes: Sequence[bool]) -> None:
        """Give each layer the mode that `modes` has listed for it."""
        for ref, is_training in zip(self._members, modes):
            layer = ref()
            if layer is not None:
                layer.training = is_training

    def is_stale(self, surely: bool) -> bool:
        """Return whether the layers have gained or lost anything. Without `surely`, it may notice that late."""
        return self._structure.has_changed(surely)


def _slots_in(infos: Iterable[LayerInfo | None], by_layer: dict[LayerInfo, list[TensorSlot]]) -> list[TensorSlot]:
    slots = []
    for info in dict.fromkeys(infos):
        if info in by_layer:
            slots += by_layer[info]
    return slots


def _by_layer(slots: Iterable[TensorSlot]) -> dict[LayerInfo, list[TensorSlot]]:
    by_layer: dict[LayerInfo, list[TensorSlot]] = {}
    for slot in slots:
        by_layer.setdefault(slot.layer, []).append(slot)
    return by_layer


def _mutable_attributes(layer: Layer) -> list[str]:
    attributes = layers.own_attributes(layer)
    return [name for name, value in attributes.items() if isinstance(value, CONTAINERS + GENERATORS)]


class Inventory:
    """Holds the layers and tensors of one model, and what the recorder has learned about its calls."""

    __slots__ = ("__dict__", "__weakref__", "now", "scans_layers")  # the compiled core reads the last two

    def __init__(self, model: Layer, scans_layers: bool = False) -> None:
        self.model = weakref.ref(model)
        self.scans_layers = scans_layers
        names = dict.fromkeys(named.name for named in layers.all_layers(model))
        self.columns = {name: column for column, name in enumerate(names)}  # the journal's, which never change
        # The journal's words for what is running. For speed, `OutputScans` writes the word for the layer directly.
        self.now: Any = [0] * _JOURNAL_WORDS
        self.calls = 0
        self.trains_in: int | None = None  # the thread of its last training call, until a backward follows
        self.last_user = this_thread()  # the one that attached, and then that of each training call and backward
        self.first_call_at = math.inf  # on the clock
        self.written: set[str] = set()  # the names of the slots that the program has changed under the watch
        self.writes_to_inputs = False
        self.layers: dict[int, LayerInfo] = {}  # by the id of the layer
        self._adopted: dict[str, Tensor] = {}
        self.refresh()

    @property
    def was_called_elsewhere(self) -> bool:
        """Return whether another thread made the last training call. This thread's tape then shows nothing of it."""
        return self.trains_in not in (None, threading.get_ident())

    @property
    def is_in_use_elsewhere(self) -> bool:
        """Return whether another thread may be training the model right now.

        Paddle runs a backward without Python's lock. To read a gradient meanwhile can crash the process.
        """
        return self.last_user != this_thread() and self.last_user.is_alive()

    def note_use(self) -> None:
        """Note that the present thread trains the model."""
        self.last_user = this_thread()

    def report_to(self, now: Any) -> None:
        """Write what is running into `now`, which holds the words of `Journal.now`."""
        self.now = now

    def note_phase(self, step: int, running: int) -> None:
        """Write the step and the pass that is running into the journal, for a post-mortem."""
        self.now[STEP] = step
        self.now[PASS] = running

    def note_running(self, is_training: bool) -> None:
        """Note that the model has begun to run, in this thread."""
        if is_training:
            self.note_use()
            self.trains_in = threading.get_ident()
            self.now[PASS] = FORWARD
        else:
            self.now[PASS] = EVALUATION

    def note_idle(self) -> None:
        """Note that the call in which the model ran has returned."""
        self.now[PASS] = IDLE
        self.now[LAYER] = _NO_LAYER

    def note_call(self, time: int, wrote_to_inputs: bool) -> None:
        """Count an outermost call of one of the model's layers, which began at `time` and has ended."""
        if time < self.first_call_at:
            self.first_call_at = time
        self.calls += 1
        if wrote_to_inputs:
            self.writes_to_inputs = True

    def note_write(self, slot: TensorSlot) -> None:
        """Note that the program is writing to the slot's tensor, or binding the slot to another."""
        self.written.add(slot.name)

    def note_backward(self) -> None:
        """Note that a backward has followed the last training call."""
        self.trains_in = None

    def column_of(self, name: str) -> int:
        """Return a layer's column in the journal. A layer that was added later shares that of its nearest parent."""
        while name not in self.columns:
            name, _, _ = name.rpartition(".")
        return self.columns[name]

    def refresh(self) -> None:
        """List the model's layers and tensors again."""
        model = self.model()
        self._scopes: dict[int, Scope] = {}  # by the id of the layer
        self.slots: list[TensorSlot]
        if model is None:
            self.layers = {}
            self.slots = []
        else:
            self.layers, self.slots = self._collect(model)
        self.parameters = [slot for slot in self.slots if not slot.is_buffer]
        self.state = [slot for slot in self.slots if slot.is_state]

        weight_bytes = sum(size_of(slot.fetch()) for slot in self.parameters)
        self.copy_limit = max(_COPY_BYTES, weight_bytes // _WEIGHT_BYTES_PER_COPIED_BYTE)
        self.copied_slots = self._choose_copies()
        self.state_by_layer = _by_layer(self.state)
        self.copied_slots_by_layer = _by_layer(self.copied_slots)
        if model is not None:
            self.scope_of(model)  # make it now, so that it notices any change from here on

    def _collect(self, model: Layer) -> tuple[dict[int, LayerInfo], list[TensorSlot]]:
        """Return an info for each layer, and a slot for each tensor. An unchanged layer keeps its known info."""
        infos = {}
        slots: dict[int, TensorSlot] = {}  # by the id of the tensor, which several layers may share
        for name, layer, path in layers.all_layers(model):
            info = self.layers.get(id(layer))
            if info is None or info.ref() is not layer or info.name != name:
                info = LayerInfo(name, layer, self)
            infos[id(layer)] = info
            for slot in _slots_of(layer, info, path):
                slots.setdefault(id(slot.fetch()), slot)
        for name, tensor in self._adopted.items():
            slot = TensorSlot(name, infos[id(model)], self._adopted, name, is_buffer=False, is_state=False)
            slots.setdefault(id(tensor), slot)
        return infos, list(slots.values())

    def _choose_copies(self) -> list[TensorSlot]:
        """Choose the slots to copy at each call, up to the limit: state before other buffers, small before large."""
        candidates = [slot for slot in self.slots if slot.is_state or (slot.is_buffer and slot.fetch().is_leaf)]
        candidates.sort(key=lambda slot: (not slot.is_state, size_of(slot.fetch())))
        chosen = []
        room = self.copy_limit
        for slot in candidates:
            size = size_of(slot.fetch())
            if 0 < size <= room:
                room -= size
                chosen.append(slot)
        return chosen

    def own_parameters(self) -> list[TensorSlot]:
        """List the parameters that the model's layers hold, without the adopted ones."""
        return [slot for slot in self.parameters if slot.holder is not self._adopted]

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """From the next refresh, also watch what an optimizer trains beside the model, such as a loss's own weights."""
        for parameter in parameters:
            if tensors.is_float(parameter):
                self._adopted[parameter.name] = parameter

    def scope_of(self, layer: Layer) -> Scope:
        """Return the layer's scope, which is kept until the next refresh."""
        scope = self._scopes.get(id(layer))
        if scope is None:
            scope = Scope(layer, self)
            self._scopes[id(layer)] = scope
        return scope

    def trainable(self) -> tuple[Sequence[TensorSlot], list[Tensor]]:
        """Return the slots of the parameters that now take gradients, and those parameters."""
        return trainable_among(self.parameters)


def _slots_of(layer: Layer, info: LayerInfo, path: str) -> Iterator[TensorSlot]:
    """Yield the slots of a layer's own floating-point parameters, and of all its own buffers."""
    prefix = ""
    if path:
        prefix = f"{path}."
    parameters = layers.parameters_of(layer)
    for key, tensor in parameters.items():
        if isinstance(tensor, Tensor) and tensors.is_float(tensor):
            is_statistic = tensor.stop_gradient and size_of(tensor) <= _STATISTIC_BYTES
            yield TensorSlot(prefix + key, info, parameters, key, is_buffer=False, is_state=is_statistic)
    buffers = layers.buffers_of(layer)
    for key, tensor in buffers.items():
        if isinstance(tensor, Tensor):
            is_saved = layers.is_saved_buffer(layer, key)
            yield TensorSlot(prefix + key, info, buffers, key, is_buffer=True, is_state=is_saved)


def bound_tensors(slots: Iterable[TensorSlot]) -> tuple[list[TensorSlot], list[Tensor]]:
    """Return those of the slots that are bound to a tensor now, and their tensors."""
    bound = []
    found = []
    for slot in slots:
        tensor = slot.holder.get(slot.key)  # as `fetch`, without the cost of a call for each tensor in each step
        if tensor is not None:
            bound.append(slot)
            found.append(tensor)
    return bound, found


def trainable_among(slots: Iterable[TensorSlot]) -> tuple[list[TensorSlot], list[Tensor]]:
    """Return those of the slots whose tensors now take gradients, and those tensors."""
    trainable = []
    found = []
    for slot in slots:
        tensor = slot.holder.get(slot.key)
        if tensor is not None and not tensor.stop_gradient:
            trainable.append(slot)
            found.append(tensor)
    return trainable, found

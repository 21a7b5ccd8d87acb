"""What a diagnosis is given, and what it returns."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol, Sequence

import numpy as np

from ..capture.inventory import Inventory, LayerInfo, TensorSlot
from ..capture.record import StepRecord, TensorRole
from ..capture.registry import Registry
from ..capture.tape import Entry, ExternalTensor, Source, TapedTensor, ancestors, external_tensors
from ..core.arrays import Array, Counts
from ..core.calls import OpCall, Target
from ..core.trees import named_leaves
from ..fault import Fault
from ..framework.layers import Layer, buffers_of, own_attributes
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.graph import Op
from ..replay.partners import Partners

_STEPS_ALLOWED, _SECONDS_ALLOWED = 8, 1.4  # the rest is for the bundle and the report
_STEPS_FOR_A_REPLAY = 2


@dataclass
class Harm:
    """A non-finite value in a tensor that must hold none."""

    role: TensorRole
    name: str
    tensor: Tensor
    counts: Counts
    peak: float
    slot: TensorSlot | None = None  # the parameter or buffer that it is, or belongs to
    inventory: Inventory | None = None  # of its model; the loss has none
    source: Source | None = None  # what made it, if that is on the tape
    mask: np.ndarray | None = None  # the elements that are new, where the tensor had infinities before

    @property
    def description(self) -> str:
        if self.role is TensorRole.GRADIENT:
            return say("harm.gradient", name=self.name)
        return say("harm.output", path=self.name) if self.role is TensorRole.OUTPUT else self.name

    @property
    def is_in_state(self) -> bool:
        """Whether its tensor is kept from step to step."""
        return self.role in (TensorRole.STATE, TensorRole.WEIGHT, TensorRole.OPTIMIZER)

    @property
    def is_from_backward(self) -> bool:
        return self.role is TensorRole.SENT_BACK or (self.role is TensorRole.GRADIENT and self.source is None)

    @property
    def variable(self) -> Tensor | None:
        """What it is the gradient of."""
        if isinstance(self.source, ExternalTensor):
            return self.source.tensor
        return None if self.slot is None else self.slot.fetch()


class RunHistory(Protocol):
    """What the steps before this one can tell."""

    updates: int
    first_call_at: float

    @property
    def is_growing(self) -> bool: ...

    @property
    def is_growing_steadily(self) -> bool: ...

    @property
    def step_seconds(self) -> float | None: ...

    def growth_of(self, weight: Tensor | None, peak: float) -> float: ...

    def is_new(self, tensor: Tensor | None) -> bool: ...

    def was_in_first_step(self, tensor: Tensor | None) -> bool: ...

    def was_bad_from_start(self, weight: Tensor | None) -> bool: ...

    def was_received(self, tensor: Tensor | None) -> bool: ...

    def has_seen(self, fault: Fault) -> bool: ...

    def has_trained(self, harm: Harm) -> bool: ...

    def last_gradient(self, harm: Harm) -> float | None: ...

    def is_usually_non_finite(self, layer: LayerInfo) -> bool: ...


@dataclass
class Incident:
    """A step that did harm."""

    step: int
    harms: Sequence[Harm]
    record: StepRecord
    registry: Registry
    frames: Sequence[FrameType]  # the user's, innermost first
    run_history: RunHistory
    began: float = field(default_factory=time.monotonic)
    replay_seconds: float = 0.0
    replayed: Sequence[Entry] = ()
    handed_over: Sequence[TapedTensor] = ()
    disbelieved: set[Entry] = field(default_factory=set)
    traced: Sequence[Op] = ()
    partners: Partners | None = None  # the ranks that replay it at the same time, and just once
    may_be_healthy: bool = False  # then only ops run again, and none of the user's code

    @property
    def deadline(self) -> float:
        """For the cause and the trials. A whole diagnosis is to take at most ten steps' time and two seconds."""
        step = self.run_history.step_seconds or self.replay_seconds / _STEPS_FOR_A_REPLAY
        return self.began + _STEPS_ALLOWED * min(step, self.replay_seconds or step) + _SECONDS_ALLOWED

    def first_flagged(self) -> LayerInfo | None:
        """Find the first layer whose output was non-finite, as it is in no healthy step."""
        flagged = [pair for entry in self.entries() if entry.readings for pair in entry.readings.flagged()]
        unusual = [layer for layer, _ in flagged if not self.run_history.is_usually_non_finite(layer)]
        return next(iter(unusual + [layer for layer, counts in flagged if counts.nan]), None)

    def sources(self) -> list[Source]:
        return [*self.record.roots, *(harm.source for harm in self.harms if harm.source is not None)]

    def entries(self) -> list[Entry]:
        """What a replay must run. Other calls matter only if they may have harmed the state or handed on a result."""
        own = ancestors(self.sources())
        has_gaps = not all(tensor.is_leaf for tensor in external_tensors(own)) or not own
        is_untaped = any(isinstance(harm.source, ExternalTensor) and not harm.is_from_backward for harm in self.harms)
        if has_gaps or is_untaped or any(harm.role is TensorRole.STATE for harm in self.harms):
            own = ancestors(self.sources(), self.record.calls)
        writes = [entry for entry in self.record.writes if own and entry.time > own[0].time and self._counts(entry)]
        return self.without_forbidden(ancestors([], [*own, *writes]))

    def without_forbidden(self, entries: list[Entry]) -> list[Entry]:
        """Leave out the calls, if they must not run again. A replay then goes on from their real results."""
        if self.may_be_healthy:
            return [entry for entry in entries if not entry.is_call]
        return entries

    def _counts(self, write: Entry) -> bool:
        """An update by hand is no part of the step, unless it is what did the harm."""
        copied = [each.tensor for each in write.copied_sources()]
        if any(harm.source and harm.role in (TensorRole.WEIGHT, TensorRole.GRADIENT) for harm in self.harms):
            return bool(copied)
        return any(item.is_buffer or item.is_state for item in filter(None, map(self.registry.slot_of, copied)))

    def variable_holding(self, tensor: Tensor) -> str | None:
        """Labels never pass through the model, so their only name is that of the user's variable."""
        for frame in self.frames:
            variables = {name: value for name, value in dict(frame.f_locals).items() if not name.startswith("__")}
            paths = [path for name, value in variables.items() for path in _paths_to(tensor, name, value)]
            if paths:
                return min(paths, key=len)
        return None

    def containers_holding(self, tensor: Tensor | None) -> list[object]:
        """The user's variable for the whole batch may hold names and ids that the model is not given."""
        values = [value for frame in self.frames for value in list(frame.f_locals.values())]
        containers: list[object] = [value for value in values if isinstance(value, (list, tuple, dict))]
        return [value for value in containers if tensor is not None and _paths_to(tensor, "", value, depth=2)][:1]

    def is_kept_by_a_layer(self, tensor: Tensor | None) -> bool:
        """As the class weights of a loss are."""
        values = [value for frame in self.frames for value in list(frame.f_locals.values()) if isinstance(value, Layer)]
        layers = [each for value in values for each in value.sublayers(include_self=True)]
        return any(each is tensor for layer in layers for each in buffers_of(layer).values())


def _paths_to(tensor: Tensor, name: str, value: object, depth: int = 3) -> list[str]:
    if isinstance(value, Layer):
        held = {**own_attributes(value), **buffers_of(value), **dict(value.named_parameters())}
        return [f"{name}.{key}" for key, each in held.items() if each is tensor]
    if isinstance(value, Tensor) or (isinstance(value, (list, tuple, dict)) and len(value) <= 64):
        return [path for path, found in named_leaves(value, Tensor, name, depth=depth) if found is tensor]
    return []


@dataclass
class Diagnosis:
    """A fault, and what its bundle and the policy need beside it."""

    fault: Fault
    layer: LayerInfo | None = None
    call: OpCall | None = None
    target: Target | None = None
    batch: dict[str, Array] = field(default_factory=dict)
    is_intended: bool = False  # nothing but an infinity that the program wrote on purpose
    is_finite_alone: bool = False  # run again by itself, the step is finite
    is_received: bool = False  # from another rank
    datum: Tensor | None = None  # the tensor that held the value, if no op made it
    plans: Sequence[Any] = ()  # the trials that its cause suggests

    def drop_tensors(self) -> None:
        """Free the op's inputs and the batch, once the bundle has been written."""
        self.call = None
        self.batch = {}

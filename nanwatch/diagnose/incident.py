"""Defines what a diagnosis is given, and what it returns."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple, Protocol, Sequence

import numpy as np

from ..capture.inventory import Inventory, LayerInfo, TensorSlot
from ..capture.record import StepRecord, TensorRole
from ..capture.registry import Registry
from ..capture.tape import Entry, ExternalTensor, Source, ancestors, external_tensors
from ..core.arrays import Array, Counts
from ..core.calls import OpCall, Target
from ..fault import Fault
from ..framework.exported import rehearsal
from ..framework.optimizers import Settings
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.partners import Partners
from ..report.trend import Point

# A whole diagnosis may take the time of ten steps, and two seconds. The rest of that is for the bundle and the report.
_STEPS_ALLOWED = 8
_SECONDS_ALLOWED = 1.4
_STEPS_FOR_A_REPLAY = 2


@dataclass(frozen=True)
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
    mask: np.ndarray | None = None  # if set, only these elements count; in state, they are those that the step made

    @property
    def description(self) -> str:
        """The tensor's name for a sentence."""
        if self.role is TensorRole.GRADIENT:
            return say("harm.gradient", name=self.name)
        if self.role is TensorRole.OUTPUT:
            return say("harm.output", path=self.name)
        return self.name

    @property
    def is_in_state(self) -> bool:
        """Whether the tensor is kept from step to step."""
        return self.role in (TensorRole.STATE, TensorRole.WEIGHT, TensorRole.OPTIMIZER)

    @property
    def is_from_backward(self) -> bool:
        """Whether backward computed the tensor. A gradient with a source was written by the program instead."""
        if self.role is TensorRole.GRADIENT:
            return self.source is None
        return self.role is TensorRole.SENT_BACK

    @property
    def variable(self) -> Tensor | None:
        """The tensor that this one is the gradient of."""
        if isinstance(self.source, ExternalTensor):
            return self.source.tensor
        if self.slot is None:
            return None
        return self.slot.fetch()


class KeptGradient(NamedTuple):
    """Describes a gradient that was not cleared between two updates, in `times` of the `total` times it was checked."""

    name: str  # of its weight
    times: int
    total: int


class Jump(NamedTuple):
    """Describes a step in which the loss or the outputs jumped, while the weights and the rate were as before."""

    step: int
    is_of_outputs: bool  # otherwise only the loss jumped
    before: float
    after: float


class RunHistory(Protocol):
    """What the steps before this one can tell. The guard implements it."""

    updates: int
    first_call_at: float

    @property
    def is_growing(self) -> bool:
        """Whether outputs, gradients or the loss had begun to grow before this step."""

    @property
    def is_growing_steadily(self) -> bool:
        """Whether they have grown step after step."""

    @property
    def have_weights_shot_up(self) -> bool:
        """Whether the last few updates have multiplied the size of the weights."""

    @property
    def step_seconds(self) -> float | None:
        """How long a healthy step takes, if that is known."""

    @property
    def losses(self) -> np.ndarray:
        """The finite losses of the recent steps, the oldest first."""

    @property
    def points(self) -> Sequence[Point]:
        """The steps that had no fault, from the run's first on. The older ones are thinned out."""

    @property
    def first_gradient(self) -> float:
        """The largest gradient of the oldest step that is known."""

    @property
    def first_peaks(self) -> dict[str, float]:
        """The size of each weight as it was built or last loaded, by its name. Weights of 0 are left out."""

    @property
    def loss_scale(self) -> float:
        """The scale of a GradScaler in the last step, or 1 if there is none."""

    @property
    def had_bad_gradients(self) -> bool:
        """Whether a gradient was non-finite in the step before this one."""

    @property
    def has_rate_risen(self) -> bool:
        """Whether the run has trained for a while at a much lower learning rate than its last."""

    @property
    def has_adaptive_optimizer(self) -> bool:
        """Whether an optimizer divides by the size of the gradients, as Adam does."""

    @property
    def kept_gradient(self) -> KeptGradient | None:
        """A gradient that the program does not clear between updates, if there is one."""

    @property
    def optimizer_settings(self) -> Sequence[Settings]:
        """The present settings of each optimizer that trains the models."""

    @property
    def first_jump(self) -> Jump | None:
        """The jump that the growth of the weights began with, if it began with one."""

    def growth_of(self, weight: Tensor | None, peak: float) -> float:
        """Return how many times larger `peak` is than the layer's first weights, or 0 if that is unknown."""

    def is_new(self, tensor: Tensor | None) -> bool:
        """Return whether the tensor was made for this step."""

    def was_in_first_step(self, tensor: Tensor | None) -> bool:
        """Return whether the first step used this same tensor."""

    def was_bad_from_start(self, weight: Tensor | None) -> bool:
        """Return whether the weight was non-finite before any training."""

    def was_received(self, tensor: Tensor | None) -> bool:
        """Return whether the tensor came from another rank."""

    def has_seen(self, fault: Fault) -> bool:
        """Return whether an earlier fault was at the same place."""

    def has_trained(self, harm: Harm) -> bool:
        """Return whether the harmed model has been trained under the watch."""

    def last_gradient(self, harm: Harm) -> float | None:
        """Return the peak of the last gradient that the harmed weight was given, if that is known."""

    def is_usually_non_finite(self, layer: LayerInfo) -> bool:
        """Return whether the layer's output is non-finite in healthy steps too."""


@dataclass(frozen=True)
class Incident:
    """A step that did harm. A diagnosis only reads it."""

    step: int
    harms: Sequence[Harm]
    record: StepRecord
    registry: Registry
    frames: Sequence[FrameType]  # the user's, innermost first
    run_history: RunHistory
    began: float = field(default_factory=time.monotonic)
    partners: Partners | None = None  # the ranks that replay it at the same time, and only once
    may_be_healthy: bool = False  # then only ops run again, and none of the user's code

    def deadline(self, replay_seconds: float) -> float:
        """Return the time by which the search for the cause and the trials must end.

        `replay_seconds` is how long a replay of the step took, or 0 if there was none.
        """
        step_seconds = self.run_history.step_seconds
        if not step_seconds:
            step_seconds = replay_seconds / _STEPS_FOR_A_REPLAY
        if replay_seconds:
            step_seconds = min(step_seconds, replay_seconds)
        began = self.began + rehearsal.seconds_spent_since(self.began)
        return began + _STEPS_ALLOWED * step_seconds + _SECONDS_ALLOWED

    def first_flagged(self) -> LayerInfo | None:
        """Find the first layer whose output was non-finite, and is not so in healthy steps. Else find the first NaN."""
        flagged: list[tuple[LayerInfo, Counts]] = []
        for entry in self.entries():
            if entry.readings:
                flagged.extend(entry.readings.flagged())
        for layer, _ in flagged:
            if not self.run_history.is_usually_non_finite(layer):
                return layer
        for layer, counts in flagged:
            if counts.nan:
                return layer
        return None

    def entries(self) -> list[Entry]:
        """List the entries of the tape that a replay must run."""
        sources: list[Source] = list(self.record.roots)
        sources.extend(harm.source for harm in self.harms if harm.source is not None)
        needed = ancestors(sources)
        if self._needs_all_calls(needed):
            needed = ancestors(sources, self.record.calls)
        writes = []
        if needed:
            later_writes = [entry for entry in self.record.writes if entry.time > needed[0].time]
            writes = [entry for entry in later_writes if self._is_part_of_step(entry)]
        return self.without_forbidden(ancestors([], [*needed, *writes]))

    def without_forbidden(self, entries: list[Entry]) -> list[Entry]:
        """Leave out the calls, if they must not run again. A replay then goes on from their real results."""
        if self.may_be_healthy:
            return [entry for entry in entries if not entry.is_call]
        return entries

    def _needs_all_calls(self, needed: list[Entry]) -> bool:
        """Return whether the step's other calls may have harmed the state, or passed on a result unseen."""
        if not needed:
            return True
        if not all(tensor.is_leaf for tensor in external_tensors(needed)):
            return True
        for harm in self.harms:
            is_untaped = isinstance(harm.source, ExternalTensor) and not harm.is_from_backward
            if is_untaped or harm.role is TensorRole.STATE:
                return True
        return False

    def _is_part_of_step(self, write: Entry) -> bool:
        """Return whether to replay a write. An update by hand is no part of the step, unless it did the harm."""
        written = [source.tensor for source in write.copied_sources()]
        for harm in self.harms:
            if harm.source is not None and harm.role in (TensorRole.WEIGHT, TensorRole.GRADIENT):
                return bool(written)
        for tensor in written:
            slot = self.registry.slot_of(tensor)
            if slot is not None and (slot.is_buffer or slot.is_state):
                return True
        return False


@dataclass
class Diagnosis:
    """A fault, with what its bundle and the policy need to know beside it."""

    fault: Fault
    layer: LayerInfo | None = None
    call: OpCall | None = None
    target: Target | None = None
    output: Array | None = None  # what `fault.output` describes, for an op or an input
    batch: dict[str, Array] = field(default_factory=dict)
    is_intended: bool = False  # it is only an infinity that the program wrote on purpose
    is_finite_alone: bool = False  # run again by itself, the step is finite
    is_received: bool = False  # the value came from another rank
    datum: Tensor | None = None  # the tensor that held the value, if no op made it

    def drop_tensors(self) -> None:
        """Free the op's arrays and the batch, once the bundle has been written."""
        self.call = None
        self.output = None
        self.batch = {}

"""A sealed step on its way through `Session.judge`."""

from __future__ import annotations

import enum
from typing import Any, Callable, Sequence

from ...capture.inventory import Inventory
from ...capture.record import Scans, StepRecord
from ...capture.tape import Entry, ExternalTensor, ancestors, clock, external_tensors
from ...core.sites import Site
from ...diagnose.incident import Diagnosis, Harm
from ...diagnose.weight_writes import WeightWrite
from ...fault import Fault
from ...framework.tensors import Tensor
from ...replay.partners import Partners
from ..model import WatchedModel
from ..policy import Action


class Suspicion(enum.IntEnum):
    """Whether a step turned finite inputs into something non-finite, and in which pass."""

    FORWARD = 0
    BACKWARD = 1
    NONE = 2


class Check:
    """The first fields are known when the step is sealed. Each stage of the judging fills in one of the others."""

    parameters: Sequence[Tensor] = ()  # those whose gradients the step added to, watched or not
    trained: Sequence[WatchedModel] = ()  # the models that own them
    spent: Sequence[Entry] = ()  # what backward ran through
    scaler: Any = None
    change: WeightWrite | None = None  # what wrote to the weights
    is_spent: bool = False  # no other backward can run through that
    optimizer_load: WeightWrite | None = None  # what filled the state of an optimizer that has not been used since
    site: Site | None = None
    target: str | None = None  # of a save
    output_is_inner: Callable[[], bool] | None = None  # whether a method of the model has yet to work on it
    is_last_look: bool = False  # before a save or at the end: what has stopped the run once does not stop it again
    is_by_hand: bool = False  # an update with no optimizer, which cannot be left out
    spans_threads: bool = False  # a model with running statistics was called in another thread, which has their copy
    survived: Check | None = None  # the call that raised on NaN, and that this step's call stood in for

    # In a job with several ranks.
    is_meeting: bool = False  # every rank is at this moment now
    waits_for_vote: bool = False  # they next meet at the update
    has_scaler: bool = False  # that update is a scaler's
    number: int = -1  # among the backward calls since they last met
    update: int | None = None
    micro_batch: int | None = None
    received: Sequence[Tensor] = ()  # the inputs that came from another rank, and take gradients
    sent: Sequence[Scans] = ()  # of the roots that went to another rank
    doubts: int | None = None  # the first vote, if it was taken on the device
    suspicion: Suspicion = Suspicion.NONE
    is_kept: bool = False  # for a replay after the vote
    partners: Partners | None = None

    has_overflow: bool = False  # in the gradients, for the scaler to skip
    is_held: bool = False  # until the ranks next meet
    diagnosis: Diagnosis | None = None
    action: Action | None = None
    deciders: Sequence[WatchedModel] = ()  # the models whose policy that was
    is_settled: bool = False  # undone and published

    def __init__(self, record: StepRecord, models: list[WatchedModel]) -> None:
        self.record, self.trigger = record, record.trigger
        self.models = models  # those that took part
        self.step = models[0].step
        self.sealed_at = next(clock)
        self.harms: list[Harm] = []
        self.evidence: list[Harm] = []  # non-finite values that were sent to another rank; no harm by themselves
        self.notes: list[str] = []

    @property
    def fault(self) -> Fault:
        assert self.diagnosis is not None
        return self.diagnosis.fault

    @property
    def owner(self) -> WatchedModel:
        """The model whose fault it is: the one that holds the culprit's layer, else the first that was harmed."""
        layer = self.diagnosis and self.diagnosis.layer
        harmed = (harm.inventory for harm in self.harms if harm.inventory is not None)
        return self.model_of(layer.inventory if layer else next(harmed, None))

    def model_of(self, inventory: Inventory | None) -> WatchedModel:
        for model in self.models:
            if model.inventory is inventory:
                return model
        return self.models[0]

    def step_of(self, model: WatchedModel) -> int:
        """Watches count from when each began."""
        return self.step if model is self.models[0] else self.step + model.step - self.models[0].step

    def set_diagnosis(self, diagnosis: Diagnosis | None) -> None:
        self.diagnosis = diagnosis
        if diagnosis is not None:
            diagnosis.fault.step = max(0, diagnosis.fault.step + self.step_of(self.owner) - self.step)

    def take_verdict(self, other: Check) -> None:
        """Of an earlier case that has waited for this moment."""
        self.diagnosis, self.action, self.deciders = other.diagnosis, other.action, other.deciders
        self.harms = self.harms or other.harms

    def own_entries(self) -> list[Entry]:
        """The work that the loss or the harmed results descend from; a dry run before it is not among them."""
        results = [harm.source for harm in self.harms if harm.source is not None]
        own = ancestors([*self.record.roots, *results])
        untaped = [root.tensor for root in self.record.roots if isinstance(root, ExternalTensor)]
        if not any(entry.snapshots for entry in own):  # a model may hand on its result through an attribute or a hook
            untaped += external_tensors(own)
        return own if all(tensor.is_leaf for tensor in untaped) else ancestors([], [*own, *self.record.calls])

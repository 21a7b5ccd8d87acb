"""Which watched weights each optimizer trains, and what is known of its state."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..capture.inventory import TensorSlot
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..framework import fleet, tensors
from ..framework.events import IN_FLEET
from ..framework.observers import Observer
from ..framework.optimizers import Optimizer, StateTensor
from ..framework.tensors import Tensor
from .model import WatchedModel
from .weights import parameter_finder

if TYPE_CHECKING:
    from .session import Session


class WatchedOptimizer:
    """Everything that is kept about one optimizer. It does not keep the optimizer alive."""

    def __init__(self) -> None:
        self.version: tuple[int, int] | None = None  # of the registry, and the number of its parameters
        self.slots: dict[WatchedModel, list[TensorSlot]] = {}
        self.models: list[WatchedModel] = []
        self.in_slices: list[WatchedModel] = []  # sharding has given it other tensors in place of these models' weights
        self.load: WeightWrite | None = WeightWrite(WriteKind.LOADED, 0)  # of its state, if no update has come since
        self.has_state_for: set[int] = set()  # the parameters that it has updated
        self._finders: dict[WatchedModel, Callable[[str], TensorSlot | None]] = {}
        self._owners: dict[str, WatchedModel] = {}  # by the optimizer's key for a parameter

    def by_model(self, state: list[StateTensor]) -> dict[WatchedModel, list[StateTensor]]:
        """Share out its state among the models that it trains. What is no model's goes to the first."""
        if len(self.models) <= 1:
            return dict.fromkeys(self.models, state)
        shares: dict[WatchedModel, list[StateTensor]] = {model: [] for model in self.models}
        for each in state:
            if each.owner not in self._owners:
                self._owners[each.owner] = self._model_behind(each.owner)
            shares[self._owners[each.owner]].append(each)
        return shares

    def _model_behind(self, owner: str) -> WatchedModel:
        for model, find_parameter in self._finders.items():
            if find_parameter(owner) is not None:
                return model
        return self.models[0]

    def train(self, slots: dict[WatchedModel, list[TensorSlot]], in_slices: list[WatchedModel]) -> None:
        """Note which weights of which models it trains."""
        self.slots = slots
        self.models = list(slots)
        self.in_slices = in_slices
        self._finders = {model: parameter_finder(model.inventory) for model in slots}
        self._owners = {}


class Update(NamedTuple):
    """One call of an optimizer's `step` or `minimize`."""

    optimizer: Optimizer
    watched: WatchedOptimizer
    parameters: list[Tensor]
    run: Callable[[], Any]
    takes_closure: bool


class Optimizers:
    """The optimizers that a session has met."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: weakref.WeakKeyDictionary[Optimizer, WatchedOptimizer] = weakref.WeakKeyDictionary()

    def find(self, optimizer: Optimizer, parameters: list[Tensor], observer: Observer) -> WatchedOptimizer:
        """`observer` is that of the code that calls it."""
        watched = self._known.get(optimizer)
        if watched is None:
            watched = self._known[optimizer] = WatchedOptimizer()
        if watched.version != (self._session.registry.version, len(parameters)):
            self._match(watched, optimizer, parameters, is_in_fleet=observer is IN_FLEET)
        return watched

    def known(self) -> dict[Optimizer, WatchedOptimizer]:
        """List the optimizers that have been met and still exist."""
        return dict(self._known)

    def unused_load(self, model: WatchedModel) -> WeightWrite | None:
        """Find a load of optimizer state for the model that no update has used yet."""
        for watched in self._known.values():
            if watched.load is not None and model in watched.models:
                return watched.load
        return None

    def on_load(self, optimizer: Optimizer, load: WeightWrite) -> None:
        self._known.setdefault(optimizer, WatchedOptimizer()).load = load

    def _match(
        self, watched: WatchedOptimizer, optimizer: Optimizer, parameters: list[Tensor], is_in_fleet: bool
    ) -> None:
        """fleet may give a rank none of the weights, or fused ones. It then trains the models that are due a vote."""
        session, registry = self._session, self._session.registry
        due = session.peers.due(list(session.models.values()))
        registry.on_weights(parameters)  # under `nanwatch run`, the last chance to find a model whose calls went unseen
        unwatched = [each for each in parameters if registry.slot_of(each) is None]
        for inventory in registry.inventories if unwatched else ():
            registry.refresh_if_stale(inventory, surely=True)
        models = session.models_of(registry.owners_of(parameters))
        in_slices = _named_by(unwatched, due) or (due if is_in_fleet and not models else [])
        if any(fleet.local_part(each) is not each for each in parameters):  # `fully_shard` lists the emptied weights
            in_slices = in_slices + models
        models = list(dict.fromkeys(models + in_slices))
        for model in models:
            if model.adopts_optimizers:
                model.add_optimizer(optimizer)
        unwatched = [each for each in unwatched if registry.slot_of(each) is None and tensors.is_float(each)]
        if unwatched and models and not in_slices:
            models[0].inventory.adopt(unwatched)
            registry.refresh(models[0].inventory)
        slots: dict[WatchedModel, list[TensorSlot]] = {model: [] for model in models}
        for slot in filter(None, map(registry.slot_of, parameters)):
            slots[session.models[slot.layer.inventory]].append(slot)
        watched.train(slots, in_slices)
        watched.version = (registry.version, len(parameters))


def _named_by(slices: list[Tensor], models: list[WatchedModel]) -> list[WatchedModel]:
    names = set(map(fleet.name_of_whole, slices)) if models else set()
    return [model for model in models if any(each.name in names for each in model.inventory.trainable()[1])]

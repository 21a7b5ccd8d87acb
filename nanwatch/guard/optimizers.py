"""Knows which watched weights each optimizer trains, and what has happened to its state."""

from __future__ import annotations

import weakref
from typing import Callable, Mapping, Sequence

from ..capture.inventory import Inventory, TensorSlot
from ..capture.registry import Registry
from ..core.threads import copy_of_shared
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..framework import fleet, tensors
from ..framework.optimizers import Optimizer, OptimizerState, learning_rate, parameters_of
from ..framework.tensors import Tensor
from .clearing import ClearingProbe
from .model import WatchedModel
from .optimizer_state import ParameterFinder


class WatchedOptimizer:
    """All that is kept about one optimizer. It does not keep the optimizer alive."""

    def __init__(self) -> None:
        self.slots: dict[WatchedModel, list[TensorSlot]] = {}  # the weights that it trains
        self.models: list[WatchedModel] = []
        self.sharded_models: list[WatchedModel] = []  # it has slices of these models' weights, in place of the weights
        self.unused_load: WeightWrite | None = WeightWrite(WriteKind.LOADED, 0)  # of its state, until the next update
        self.rate_factor = 1.0  # rollbacks lower it
        self.clearing = ClearingProbe()
        self._version: tuple[int, int] | None = None  # that of the registry, and the number of its parameters
        self._with_state: set[int] = set()  # the ids of the parameters that it has updated
        self._finders: dict[WatchedModel, ParameterFinder] = {}
        self._owners: dict[str, WatchedModel] = {}  # by the optimizer's key for a parameter

    def note_load(self, load: WeightWrite) -> None:
        self.unused_load = load

    def note_update(self) -> None:
        self.unused_load = None
        self.clearing.note_update()

    def scale_rate(self, factor: float) -> None:
        self.rate_factor *= factor

    def rate_applied_by(self, optimizer: Optimizer) -> float | None:
        """Return the optimizer's present rate, as the rollbacks have lowered it. Return None if it is a tensor."""
        rate = learning_rate(optimizer)
        if rate is None:
            return None
        return rate * self.rate_factor

    def has_state_for(self, parameters: Sequence[Tensor]) -> bool:
        return self._with_state.issuperset(map(id, parameters))

    def note_state_for(self, parameters: Sequence[Tensor]) -> None:
        self._with_state.update(map(id, parameters))

    def by_model(self, state: OptimizerState) -> dict[WatchedModel, OptimizerState]:
        """Share out its state among the models that it trains. What belongs to no model goes to the first."""
        if len(self.models) <= 1:
            return dict.fromkeys(self.models, state)
        shares: dict[WatchedModel, OptimizerState] = {}
        for model in self.models:
            shares[model] = {kind: {} for kind in state}
        for kind, by_owner in state.items():
            for owner, tensor in by_owner.items():
                if owner not in self._owners:
                    self._owners[owner] = self._model_behind(owner)
                shares[self._owners[owner]][kind][owner] = tensor
        return shares

    def _model_behind(self, owner: str) -> WatchedModel:
        for model, finder in self._finders.items():
            if finder.find(owner) is not None:
                return model
        return self.models[0]

    def _train(self, slots: dict[WatchedModel, list[TensorSlot]], sharded_models: list[WatchedModel]) -> None:
        self.slots = slots
        self.models = list(slots)
        self.sharded_models = sharded_models
        self._finders = {model: ParameterFinder(model.inventory) for model in slots}
        self._owners = {}


class Optimizers:
    """The optimizers that a session has met. `models` returns the watched models as they are at that time."""

    def __init__(self, registry: Registry, models: Callable[[], Mapping[Inventory, WatchedModel]]) -> None:
        self._registry = registry
        self._models = models
        self._known: weakref.WeakKeyDictionary[Optimizer, WatchedOptimizer] = weakref.WeakKeyDictionary()

    def known(self) -> dict[Optimizer, WatchedOptimizer]:
        """Return the optimizers that have been met and still exist."""
        return copy_of_shared(self._known)

    def record_of(self, optimizer: Optimizer) -> WatchedOptimizer:
        if optimizer not in self._known:
            self._known[optimizer] = WatchedOptimizer()
        return self._known[optimizer]

    def before_backward(self) -> None:
        """Let each optimizer's probe see the gradients that a backward is about to add to."""
        for watched in self.known().values():
            if not any(model.inventory.is_in_use_elsewhere for model in watched.models):
                watched.clearing.before_backward(watched.slots.values())

    def rate_of(self, model: WatchedModel) -> float | None:
        """Return the rate that the model is trained at. If its optimizers differ, no one rate can be blamed."""
        rates = {self.record_of(optimizer).rate_applied_by(optimizer) for optimizer in model.optimizers()}
        if len(rates) > 1:
            rates.discard(0.0)  # such an optimizer moves nothing, as ModelAverage does
        if len(rates) != 1:
            return None
        return rates.pop()

    def unused_load(self, model: WatchedModel) -> WeightWrite | None:
        """Find a load of optimizer state for the model that no update has used yet."""
        for watched in self.known().values():
            if watched.unused_load is not None and model in watched.models:
                return watched.unused_load
        return None

    def match(
        self, optimizer: Optimizer, parameters: list[Tensor], due: list[WatchedModel], is_in_fleet: bool
    ) -> WatchedOptimizer:
        """Return the optimizer's record, with the watched weights that it now trains.

        fleet may give a rank's optimizer slices of the weights, fused weights, or none. It is then taken to train the
        models that are `due` a vote. `is_in_fleet` says that one of fleet's wrappers has called it.
        """
        watched = self.record_of(optimizer)
        if watched._version == (self._registry.version, len(parameters)):
            return watched
        unknown = self._find_new_weights(parameters)
        owners = [self._models()[inventory] for inventory in self._registry.owners_of(parameters)]
        sharded = _models_with_slices_among(unknown, due)
        if not sharded and is_in_fleet and not owners:
            sharded = due
        has_emptied_weights = any(fleet.local_part(each) is not each for each in parameters)  # under `fully_shard`
        if has_emptied_weights:
            sharded = sharded + owners
        models = list(dict.fromkeys(owners + sharded))
        if not models and not is_in_fleet:
            models = self._first_to_name(optimizer, unknown)
        for model in models:
            if model.attachment.adopts_optimizers:
                model.name_optimizer(optimizer)
        if models and not sharded:
            self._adopt(unknown, models[0])
        watched._train(self._slots_by_model(parameters, models), sharded)
        watched._version = (self._registry.version, len(parameters))
        return watched

    def match_named(self, model: WatchedModel) -> None:
        """Watch what the model's named optimizers train beside it, so that its first backward covers that too."""
        for optimizer in filter(model.is_named, model.optimizers()):
            self.match(optimizer, parameters_of(optimizer), due=[], is_in_fleet=False)

    def _find_new_weights(self, parameters: list[Tensor]) -> list[Tensor]:
        """Look for the parameters in the models. Return those that no model was known to hold before this look."""
        registry = self._registry
        registry.on_weights(parameters)  # under `nanwatch run`, the last chance to find a model whose calls went unseen
        unknown = [each for each in parameters if registry.slot_of(each) is None]
        if unknown:
            for inventory in registry.inventories:
                registry.refresh_if_stale(inventory, surely=True)
        return unknown

    def _first_to_name(self, optimizer: Optimizer, parameters: list[Tensor]) -> list[WatchedModel]:
        """List the model that is to watch the weights of a named optimizer, if no model holds any of them."""
        naming = [model for model in self._models().values() if model.is_named(optimizer)]
        if _models_with_slices_among(parameters, naming):
            return []
        return naming[:1]

    def _adopt(self, parameters: list[Tensor], model: WatchedModel) -> None:
        """Watch with the model what the optimizer trains beside it, such as the weights of a loss."""
        adopted = [each for each in parameters if self._registry.slot_of(each) is None and tensors.is_float(each)]
        if adopted:
            model.inventory.adopt(adopted)
            self._registry.refresh(model.inventory)

    def _slots_by_model(
        self, parameters: list[Tensor], models: list[WatchedModel]
    ) -> dict[WatchedModel, list[TensorSlot]]:
        slots: dict[WatchedModel, list[TensorSlot]] = {model: [] for model in models}
        for parameter in parameters:
            slot = self._registry.slot_of(parameter)
            if slot is not None:
                slots[self._models()[slot.layer.inventory]].append(slot)
        return slots


def _models_with_slices_among(parameters: list[Tensor], models: list[WatchedModel]) -> list[WatchedModel]:
    if not models:
        return []
    names = {fleet.name_of_whole(parameter) for parameter in parameters}
    found = []
    for model in models:
        _, weights = model.inventory.trainable()
        if any(weight.name in names for weight in weights):
            found.append(model)
    return found

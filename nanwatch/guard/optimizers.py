"""Which watched weights each optimizer trains, and what is known of its state."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ..capture.inventory import Item
from ..framework import fleet, tensors
from ..framework.events import IN_FLEET
from ..framework.observers import Observer
from ..framework.optimizers import Optimizer
from ..framework.tensors import Tensor
from .models import WatchedModel

if TYPE_CHECKING:
    from .session import Session


class WatchedOptimizer:
    """Everything that is kept about one optimizer. It does not keep the optimizer alive."""

    def __init__(self) -> None:
        self.version: tuple[int, int] | None = None  # of the registry, and the number of its parameters
        self.items: dict[WatchedModel, list[Item]] = {}
        self.models: list[WatchedModel] = []
        self.ids: frozenset[int] = frozenset()  # of all its parameters
        self.in_slices: list[WatchedModel] = []  # sharding has given it other tensors in place of these models' weights
        self.is_state_checked = False  # since it was made or loaded
        self.has_state_for: set[int] = set()  # the parameters that it has updated

    def forget_bounds(self) -> None:
        for model in self.models:
            model.bounds.pop(self, None)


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

    def on_load(self, optimizer: Optimizer) -> None:
        if optimizer in self._known:
            self._known[optimizer].is_state_checked = False
            self._known[optimizer].forget_bounds()

    def _match(
        self, watched: WatchedOptimizer, optimizer: Optimizer, parameters: list[Tensor], is_in_fleet: bool
    ) -> None:
        """fleet may give a rank none of the weights, or fused ones. It then trains the models that are due a vote."""
        session, registry = self._session, self._session.registry
        due = session.peers.due(list(session.models.values()))
        registry.on_weights(parameters)  # under `nanwatch run`, the last chance to find a model whose calls went unseen
        strangers = [each for each in parameters if registry.item_of(each) is None]
        for inventory in registry.inventories if strangers else ():
            registry.refresh_if_stale(inventory, surely=True)
        models = session.models_of(registry.owners_of(parameters))
        in_slices = _named_by(strangers, due) or (due if is_in_fleet and not models else [])
        models = list(dict.fromkeys(models + in_slices))
        for model in models:
            if model.adopts_optimizers:
                model.add_optimizer(optimizer)
        strangers = [each for each in strangers if registry.item_of(each) is None and tensors.is_float(each)]
        if strangers and models and not in_slices and optimizer in models[0].optimizers:
            models[0].inventory.adopt(strangers)
            registry.refresh(models[0].inventory)
        watched.forget_bounds()
        watched.items = {model: [] for model in models}
        for item in filter(None, map(registry.item_of, parameters)):
            watched.items[session.models[item.layer.inventory]].append(item)
        watched.models, watched.in_slices, watched.ids = models, in_slices, frozenset(map(id, parameters))
        watched.version = (registry.version, len(parameters))


def _named_by(slices: list[Tensor], models: list[WatchedModel]) -> list[WatchedModel]:
    names = set(map(fleet.name_of_whole, slices)) if models else set()
    return [model for model in models if any(each.name in names for each in model.inventory.trainable()[1])]

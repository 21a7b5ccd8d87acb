"""Gathers the state that goes into a rescue checkpoint, and leaves out what is not finite."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Sequence

from ...capture.record import ScanGroup, TensorRole
from ...diagnose.incident import Harm
from ...framework import expressions, fleet, layers, optimizers, tensors
from ...framework.layers import Layer
from ...framework.optimizers import Optimizer
from ...framework.state_files import Zeros, tensors_in
from ...framework.tensors import Tensor
from ...messages import say
from ...scan.choose import scan_now
from ..allowances import may_start_so
from ..harm import find_harm
from ..model import WatchedModel
from ..optimizer_state import ParameterFinder
from .first_weights import FirstWeights, is_statistic

HIDDEN_PREFIX = "hidden_layers"  # begins the keys of the layers that a model keeps in plain lists


class NoRescue(Exception):
    """No checkpoint can be written. The argument is the sentence that says why."""


@dataclass
class ModelState:
    """What is saved of one model."""

    variable: str  # the model's name in the code that resumes
    content: dict[str, Any]
    hidden_layers: list[str]  # the expression that reaches each
    has_own_loader: bool  # its class overrides `set_state_dict`, which may then expect other keys


@dataclass
class OptimizerState:
    """What is saved of one optimizer."""

    variable: str  # the optimizer's name in the code that resumes
    parameter_list: str  # the expression that reaches its parameters
    weights: dict[str, Tensor]  # those that are in no model, by their place in that list
    content: dict[str, Any] | None  # None if it cannot be used


@dataclass
class LeftOut:
    """What a rescue checkpoint lacks, by name."""

    weights: list[str] = field(default_factory=list)  # not finite
    buffers: list[str] = field(default_factory=list)  # not finite; running statistics count as buffers
    moments: list[str] = field(default_factory=list)  # the weights whose moments were not finite, and are now zero
    masters: list[str] = field(default_factory=list)  # the weights whose master weights are not finite
    optimizers: list[str] = field(default_factory=list)  # whose state is of no use without what is not finite
    base: dict[str, int] = field(default_factory=dict)  # frozen and unchanged; with the bytes of each

    @property
    def has_losses(self) -> bool:
        return bool(self.weights or self.buffers or self.moments or self.masters or self.optimizers)


class RescueState:
    """The finite state of some models and their optimizers. Add every model before the first optimizer."""

    def __init__(self, keeps_base: bool) -> None:
        self.models: list[ModelState] = []
        self.optimizers: list[OptimizerState] = []
        self.left_out = LeftOut()
        self.has_weights = False  # that are finite and worth saving
        self.casts: list[tuple[str, str, str]] = []  # a weight's name, its type at the first call, and its type now
        self._keeps_base = keeps_base
        self._watched: list[WatchedModel] = []
        self._seen: list[Tensor] = []

    def add_model(self, model: WatchedModel, layer: Layer, variable: str, first: FirstWeights | None) -> None:
        self._watched.append(model)
        # Sharding replaces the layer's own method with one that communicates, and a hook may copy every weight.
        content = dict(Layer.state_dict(layer, use_hook=False))
        hidden: list[str] = []
        for expression, each in expressions.hidden_layers(layer, variable).items():
            state = Layer.state_dict(each, structured_name_prefix=f"{HIDDEN_PREFIX}.{len(hidden)}.", use_hook=False)
            if state:
                content.update(state)
                hidden.append(expression)
        named = {key: value for key, value in content.items() if isinstance(value, Tensor)}
        _require_whole(list(named.values()))
        self._seen += named.values()
        if first is not None:
            self._note_casts(named, first)
            for key in self._base_among(named, first):
                self.left_out.base[f"{variable}.{key}"] = tensors.size_of(named.pop(key))
                del content[key]
        for key in self._harmed_among(named, _parameter_ids(layer)):
            del content[key]
        self.models.append(ModelState(variable, content, hidden, _has_own_loader(layer)))

    def add_optimizer(self, optimizer: Optimizer, variable: str) -> None:
        weights = self._weights_outside_models(optimizer)
        _require_whole(list(weights.values()))
        self._seen += weights.values()
        by_name = {each.name: each for each in weights.values()}
        harmed = self._harmed_among(by_name, set(map(id, weights.values())))
        finite = {place: each for place, each in weights.items() if each.name not in harmed}
        content = self._usable_state(optimizer)
        if content is None:
            self.left_out.optimizers.append(variable)
        parameter_list = expressions.parameter_list(optimizer, variable)
        self.optimizers.append(OptimizerState(variable, parameter_list, finite, content))

    def _note_casts(self, named: dict[str, Tensor], first: FirstWeights) -> None:
        for key, tensor in named.items():
            before = first.dtype_of(tensor)
            now = tensors.name_of_dtype(tensor.dtype)
            if before is not None and before != now:
                self.casts.append((key, before, now))

    def _base_among(self, named: dict[str, Tensor], first: FirstWeights) -> list[str]:
        if self._keeps_base:
            return []
        return [key for key, tensor in named.items() if first.is_unchanged_base(tensor)]

    def _weights_outside_models(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Find the weights that are not saved yet. Sharding gives an optimizer slices of those that are."""
        names = {each.name for each in self._seen}
        saved = set(map(id, self._seen))
        weights = {}
        for place, weight in enumerate(optimizers.parameters_of(optimizer)):
            is_slice = fleet.splits_models() and fleet.name_of_whole(weight) in names
            if id(weight) not in saved and not is_slice and tensors.has_memory(weight):
                weights[str(place)] = weight
        return weights

    def _harmed_among(self, named: dict[str, Tensor], parameters: set[int]) -> list[str]:
        """Return the keys of the tensors that must not be saved, and note each as a lost weight or buffer."""
        harmed = {id(harm.tensor) for harm in self._harms_in(named) if not self._is_meant(harm)}
        for key, tensor in named.items():
            is_weight = id(tensor) in parameters and not is_statistic(tensor)
            if id(tensor) not in harmed:
                self.has_weights |= is_weight
            elif is_weight:
                self.left_out.weights.append(key)
            else:
                self.left_out.buffers.append(key)
        return [key for key, tensor in named.items() if id(tensor) in harmed]

    def _harms_in(self, named: dict[str, Tensor]) -> list[Harm]:
        slots = {id(slot.fetch()): slot for model in self._watched for slot in model.inventory.slots}
        found = list(named.values())
        group = ScanGroup(TensorRole.STATE, found, None, [slots.get(id(each)) for each in found], list(named))
        return find_harm([group], [scan_now(found)])

    def _is_meant(self, harm: Harm) -> bool:
        """Return True for what `allow` names, and for infinities such as a mask's, which the program has set."""
        for model in self._watched:
            if harm.slot is not None and harm.inventory is model.inventory:
                allowances = model.allowances
                was_set = allowances.began_bad(harm.slot.name) and allowances.covers_saved(harm)
                return was_set or allowances.names_buffer(harm)
        return may_start_so(harm)

    def _usable_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """Return the optimizer's state in a form that is finite and that it can load, or None if there is none."""
        if not math.isfinite(optimizers.learning_rate(optimizer) or 0.0):
            return None
        content = dict(optimizer.state_dict())
        _require_whole(list(tensors_in(content)))
        harms = self._harms_in({str(id(each)): each for each in tensors_in(content)})
        masters = content.get("master_weights", {})
        master_ids = set(map(id, masters.values()))
        harmed = {id(harm.tensor) for harm in harms if not (id(harm.tensor) in master_ids and may_start_so(harm))}
        moment_owners = {}  # by the id of the moment
        for by_owner in optimizers.moments_of(optimizer).values():
            for owner, tensor in by_owner.items():
                if id(tensor) not in master_ids:
                    moment_owners[id(tensor)] = owner
        if not harmed <= master_ids | moment_owners.keys():
            return None

        # Paddle loads no state that lacks a moment. One that is zero beside one that is not would make a huge update.
        owners = dict.fromkeys(owner for moment, owner in moment_owners.items() if moment in harmed)
        zeroed = {moment for moment, owner in moment_owners.items() if owner in owners}
        content.update({key: Zeros(value) for key, value in content.items() if id(value) in zeroed})
        self.left_out.moments += map(self._weight_behind, owners)

        # The optimizer makes a missing master weight anew, from its weight.
        lost = [name for name, master in masters.items() if id(master) in harmed]
        if lost:
            content["master_weights"] = {name: master for name, master in masters.items() if name not in lost}
            self.left_out.masters += map(self._weight_behind, lost)
        return content

    def _weight_behind(self, owner: str) -> str:
        """Turn Paddle's name for a weight, or for its master weight, into the model's name for it."""
        for model in self._watched:
            slot = ParameterFinder(model.inventory).find(owner)
            if slot is not None:
                return slot.name
        return owner


def _has_own_loader(model: Layer) -> bool:
    return any("set_state_dict" in vars(cls) for cls in type(model).__mro__ if cls is not Layer)


def _parameter_ids(model: Layer) -> set[int]:
    return {id(weight) for each in layers.all_layers(model) for weight in layers.parameters_of(each.layer).values()}


def _require_whole(found: Sequence[Tensor]) -> None:
    for tensor in found:
        if not tensor.is_dense() or not (tensors.has_memory(tensor) or 0 in tensor.shape):
            raise NoRescue(say("rescue.sharded"))

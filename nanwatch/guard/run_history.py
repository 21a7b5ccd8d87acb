"""What the steps before a fault can tell of its cause."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from ..capture.inventory import LayerInfo
from ..capture.record import StepRecord
from ..capture.registry import Registry
from ..capture.tape import ancestors, external_tensors
from ..diagnose.incident import Harm
from ..fault import Fault
from ..framework.tensors import Tensor
from ..report import growth
from .model import WatchedModel

_RECENT_ROWS = 20


class RunHistory:
    """Of the models that took part in a step."""

    def __init__(self, models: Sequence[WatchedModel], registry: Registry, record: StepRecord) -> None:
        self._models, self._registry, self._record = models, registry, record
        self.updates = max(max(model.updates, model.trained_steps) for model in models)
        self.first_call_at = min(model.inventory.first_call_at for model in models)

    @functools.cached_property
    def _growths(self) -> list[growth.Growth]:
        return [each for model in self._models for each in model.history.growths()]

    @property
    def is_growing(self) -> bool:
        """Outputs, gradients or the loss had begun to grow before this step."""
        return any(each.steps > 1 or each.until != self._models[0].step for each in self._growths)

    @property
    def is_growing_steadily(self) -> bool:
        return any(each.is_sustained for each in self._growths)

    @property
    def step_seconds(self) -> float | None:
        times = self._models[0].history.journal.rows()["time"][-_RECENT_ROWS:]
        return float(np.median(np.diff(times))) if len(times) > 1 else None

    def growth_of(self, weight: Tensor | None, peak: float) -> float:
        """Against the largest first weight of its layer, since a bias begins at 0. It is 0 where that is unknown."""
        slot = None if weight is None else self._registry.slot_of(weight)
        firsts = [model.first_peaks.get(slot.layer, 0.0) for model in self._models if slot is not None]
        return peak / max(max(firsts), 0.1) if firsts and max(firsts) > 0 else 0.0

    def is_new(self, tensor: Tensor | None) -> bool:
        """Whether it was made for this step. One that only a layer's code reads is seen at no other time."""
        if tensor is None or tensor.name.startswith("nanwatch_"):  # by the replay
            return True
        held = external_tensors(ancestors(self._record.roots, self._record.calls))
        return self.updates > 0 and not self.was_in_first_step(tensor) and any(each is tensor for each in held)

    def was_in_first_step(self, tensor: Tensor | None) -> bool:
        return tensor is not None and any(model.first_inputs.get(id(tensor)) is tensor for model in self._models)

    def was_bad_from_start(self, weight: Tensor | None) -> bool:
        slot = None if weight is None else self._registry.slot_of(weight)
        is_accepted = slot is not None and any(model.allowances.began_bad(slot.name) for model in self._models)
        return is_accepted or not self.updates

    def was_received(self, tensor: Tensor | None) -> bool:
        return tensor is not None and self._record.tape.sender_of(tensor) is not None

    def has_seen(self, fault: Fault) -> bool:
        return any(fault.place in model.places for model in self._models)

    def _model_of(self, harm: Harm) -> WatchedModel:
        return next((model for model in self._models if model.inventory is harm.inventory), self._models[0])

    def has_trained(self, harm: Harm) -> bool:
        return self._model_of(harm).trained_steps > 0

    def last_gradient(self, harm: Harm) -> float | None:
        return self._model_of(harm).history.last_gradient(harm.slot and harm.slot.layer)

    def is_usually_non_finite(self, layer: LayerInfo) -> bool:
        return any(layer in model.allowances.usual_layers for model in self._models)

"""Answers a diagnosis's questions about the steps before a fault."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from ..capture.inventory import LayerInfo, TensorSlot
from ..capture.record import StepRecord
from ..capture.registry import Registry
from ..capture.tape import ancestors, external_tensors
from ..diagnose.incident import Harm, Jump, KeptGradient
from ..fault import Fault
from ..framework.names import FRESH_PREFIX
from ..framework.optimizers import Optimizer, Settings, epsilon, settings_of
from ..framework.tensors import Tensor
from ..report import onset
from ..report.trend import Point
from ..storage.journal import HAS_INF, HAS_NAN
from .model import WatchedModel
from .optimizers import Optimizers, WatchedOptimizer

_RECENT_ROWS = 20
_STEPS_OF_STEADY_GROWTH = 2
_SMALLEST_FIRST_PEAK = 0.1
_RISEN_RATE = 3.0  # times a rate at which the run has trained
_ROWS_OF_TRAINING = 10


class RunHistory:
    """The past of the models that took part in a step."""

    def __init__(
        self, models: Sequence[WatchedModel], registry: Registry, record: StepRecord, optimizers: Optimizers
    ) -> None:
        self._models = models
        self._registry = registry
        self._record = record
        self._optimizers = optimizers
        self.updates = max(max(model.updates, model.trained_steps) for model in models)
        self.first_call_at = min(model.inventory.first_call_at for model in models)

    @functools.cached_property
    def _steps_of_growth(self) -> int:
        """How many of the steps before this one were part of a steep rise that is not over."""
        steps = 0
        for model in self._models:
            excursion = model.history.blow_ups.growth_so_far()
            if excursion is not None:
                steps = max(steps, len(excursion.during))
        return steps

    @property
    def is_growing(self) -> bool:
        """Whether the outputs, the gradients or the loss had begun to grow before this step."""
        return self._steps_of_growth > 0

    @property
    def is_growing_steadily(self) -> bool:
        return self._steps_of_growth >= _STEPS_OF_STEADY_GROWTH

    @property
    def have_weights_shot_up(self) -> bool:
        return any(model.history.blow_ups.have_weights_shot_up for model in self._models)

    @property
    def step_seconds(self) -> float | None:
        """The time that a recent step took, or None before the second step."""
        times = self._models[0].history.journal.rows()["time"][-_RECENT_ROWS:]
        if len(times) < 2:
            return None
        return float(np.median(np.diff(times)))

    @functools.cached_property
    def losses(self) -> np.ndarray:
        """The finite losses that the journal still holds, the oldest first."""
        losses = self._models[0].history.journal.rows()["loss"]
        return losses[np.isfinite(losses)]

    @property
    def points(self) -> Sequence[Point]:
        return self._models[0].history.blow_ups.points

    @property
    def first_gradient(self) -> float:
        """The largest gradient in the journal's oldest row, or 0 if there is none."""
        peak = 0.0
        for model in self._models:
            journal = model.history.journal
            gradients = journal.rows()["peaks"][:1, len(journal.meta.layers) :]
            peak = max(peak, float(gradients.max(initial=0.0)))
        return peak

    @property
    def first_peaks(self) -> dict[str, float]:
        """The size of each weight as it was built or last loaded, by its name. Weights of 0 are left out."""
        peaks = {}
        for model in self._models:
            peaks.update({name: peak for name, peak in model.baseline.peaks_by_name.items() if peak > 0})
        return peaks

    @property
    def loss_scale(self) -> float:
        """The scale of a GradScaler in the last step, or 1 if there is none."""
        scales = self._models[0].history.journal.rows(last=1)["loss_scale"]
        return float(np.fmax.reduce(scales, initial=1.0))

    @property
    def had_bad_gradients(self) -> bool:
        """Whether a gradient was non-finite in the step before this one."""
        for model in self._models:
            journal = model.history.journal
            flags = journal.rows(last=2)["flags"][:-1, len(journal.meta.layers) :]
            if (flags & (HAS_NAN | HAS_INF)).any():
                return True
        return False

    @property
    def has_rate_risen(self) -> bool:
        """Whether the run has trained for a while at a much lower learning rate than its last."""
        rates = self._models[0].history.journal.rows()["learning_rate"]
        rates = rates[np.isfinite(rates)]
        if not rates.size:
            return False
        return int(np.count_nonzero(_RISEN_RATE * rates <= rates[-1])) >= _ROWS_OF_TRAINING

    @property
    def has_adaptive_optimizer(self) -> bool:
        """Whether an optimizer divides by the size of the gradients, as Adam does."""
        return any(epsilon(optimizer) is not None for optimizer in self._own_optimizers())

    @functools.cached_property
    def kept_gradient(self) -> KeptGradient | None:
        """A gradient that the program does not clear between updates, if there is one."""
        for watched in self._own_optimizers().values():
            kept = watched.clearing.kept_gradient()
            if kept is not None:
                return kept
        return None

    @property
    def optimizer_settings(self) -> list[Settings]:
        return [settings_of(optimizer) for optimizer in self._own_optimizers()]

    @property
    def first_jump(self) -> Jump | None:
        """The jump that the growth of the weights began with, if it began with one."""
        for model in self._models:
            excursion = model.history.blow_ups.growth_so_far(is_divergence=True)
            if excursion is None:
                continue
            before = excursion.last_normal
            after = excursion.onset
            if onset.began_with_odd_inputs(excursion):
                return Jump(after.step, True, before.output, after.output)
            if onset.began_with_odd_targets(excursion):
                return Jump(after.step, False, before.loss, after.loss)
        return None

    def _own_optimizers(self) -> dict[Optimizer, WatchedOptimizer]:
        own = {}
        for optimizer, watched in self._optimizers.known().items():
            if any(model in watched.models for model in self._models):
                own[optimizer] = watched
        return own

    def growth_of(self, weight: Tensor | None, peak: float) -> float:
        """Return how many times a weight has grown, or 0 if that is not known.

        It is measured against the largest first weight of its layer, since a bias begins at 0.
        """
        slot = self._slot_of(weight)
        if slot is None:
            return 0.0
        first_peak = max(model.baseline.peak_of(slot.layer) for model in self._models)
        if first_peak > 0:
            return peak / max(first_peak, _SMALLEST_FIRST_PEAK)
        return 0.0

    def is_new(self, tensor: Tensor | None) -> bool:
        """Return whether a tensor was made for this step. That is not known of one that only a layer's code reads."""
        if tensor is None or tensor.name.startswith(FRESH_PREFIX):  # a replay has made it
            return True
        if self.updates == 0 or self.was_in_first_step(tensor):
            return False
        inputs = external_tensors(ancestors(self._record.roots, self._record.calls))
        return any(each is tensor for each in inputs)

    def was_in_first_step(self, tensor: Tensor | None) -> bool:
        return tensor is not None and any(model.baseline.was_input(tensor) for model in self._models)

    def was_bad_from_start(self, weight: Tensor | None) -> bool:
        if self.updates == 0:
            return True
        slot = self._slot_of(weight)
        return slot is not None and any(model.allowances.began_bad(slot.name) for model in self._models)

    def was_received(self, tensor: Tensor | None) -> bool:
        """Return whether a tensor came from another rank."""
        return tensor is not None and self._record.tape.sender_of(tensor) is not None

    def has_seen(self, fault: Fault) -> bool:
        """Return whether an earlier fault was at the same place."""
        return any(model.fault_log.has_seen(fault.place) for model in self._models)

    def has_trained(self, harm: Harm) -> bool:
        """Return whether the harmed model has had a backward under this watch."""
        return self._model_of(harm).trained_steps > 0

    def last_gradient(self, harm: Harm) -> float | None:
        """Return the largest gradient of the last step, in the harmed layer or else in the whole model."""
        layer = None
        if harm.slot is not None:
            layer = harm.slot.layer
        return self._model_of(harm).history.last_gradient(layer)

    def is_usually_non_finite(self, layer: LayerInfo) -> bool:
        """Return whether the layer's output has been non-finite in a healthy step."""
        return any(model.allowances.is_usually_non_finite(layer) for model in self._models)

    def _slot_of(self, weight: Tensor | None) -> TensorSlot | None:
        if weight is None:
            return None
        return self._registry.slot_of(weight)

    def _model_of(self, harm: Harm) -> WatchedModel:
        for model in self._models:
            if model.inventory is harm.inventory:
                return model
        return self._models[0]

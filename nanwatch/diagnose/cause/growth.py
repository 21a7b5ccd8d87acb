"""Why a value was too large: weights that grew, a state that is carried on and grew, an outlier, or a narrow type."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from ...core import traits
from ...core.arrays import FLOAT_TYPES
from ...replay.graph import Op, Value
from ..blame.cpu_comparison import ancestor_ops
from ..experiments import Experiments, is_real
from ..incident import Incident
from ..step_inputs import InputKind, StepInputs
from .explanation import CauseKind, Explanation, explain
from .failing_input import FailingInput, FailureMode

_GROWN, _SURELY_GROWN = 3.0, 10.0  # times a layer's first weights: the former only where the journal shows growth too
_OUTLIER = 30.0  # times the usual size of a sample's largest element
_LARGE = 100.0
_CHAIN = 4  # so many products in a row are a deep or unrolled network, whose growth no one op explains


class Magnitudes:
    """Asks of the values that a failing one descends from."""

    def __init__(
        self, experiments: Experiments, roles: StepInputs, incident: Incident, values: Iterable[Value]
    ) -> None:
        self._experiments, self._roles, self._past = experiments, roles, incident.run_history
        values = list(values)
        self._behind = list(dict.fromkeys([*values, *(each for op in ancestor_ops(values) for each in op.inputs)]))
        self._leaves = [value for value in self._behind if value.producer is None and is_real(value)]

    def of_history_or_batch(self, is_overflow: bool) -> Explanation | None:
        """These also explain an op that saturates, but then only if the journal shows growth too."""
        weight, growth = self._most_grown()
        is_steady = self._past.is_growing_steadily
        if weight is not None and growth >= _GROWN and is_steady:
            return self._divergence(weight, growth)
        carried = self._carried(is_steady) if is_overflow else None
        outlier = None if carried else self.outlier()
        if outlier is None and weight is not None:
            needed = _GROWN if self._past.is_growing else _SURELY_GROWN
            if growth >= needed and (is_overflow or self._past.is_growing) and not (carried and growth < _SURELY_GROWN):
                return self._divergence(weight, growth)
        return carried or outlier

    def divergence(self) -> Explanation | None:
        """Weights that have grown far drive a kernel to inputs that it was never meant for."""
        weight, growth = self._most_grown()
        return self._divergence(weight, growth) if weight is not None and growth >= _SURELY_GROWN else None

    def _most_grown(self) -> tuple[Value | None, float]:
        weights = [leaf for leaf in self._leaves if self._roles[leaf] is InputKind.WEIGHT]
        growths = [(self._past.growth_of(weight.original, weight.peak), weight) for weight in weights]
        growth, weight = max(growths, key=lambda pair: pair[0], default=(0.0, None))
        return weight, growth

    def _divergence(self, weight: Value, growth: float) -> Explanation:
        name = self._roles.name_of(weight)
        return explain(CauseKind.DIVERGENCE, "divergence", None, name, peak=weight.peak, first=weight.peak / growth)

    def _carried(self, is_steady: bool) -> Explanation | None:
        """What has passed through NumPy looks like the batch. It is carried state if it has been growing steadily."""
        wanted = (InputKind.CARRIED, InputKind.BATCH) if is_steady else (InputKind.CARRIED,)
        state = max(
            (each for each in self._leaves if self._roles[each] in wanted), key=lambda each: each.peak, default=None
        )
        if state is None or state.peak < _LARGE or not self._past.updates or self._past.was_received(state.original):
            return None
        if state.peak < max(leaf.peak for leaf in self._leaves) or not (is_steady or state.peak > _LARGE**2):
            return None
        return explain(CauseKind.CARRIED_STATE, "carried_state", None, self._name_of(state), peak=state.peak)

    def _name_of(self, value: Value) -> str | None:
        """A state is often detached or cast on its way into the model."""
        later = [each for op in value.consumers if op.name in traits.MOVERS for each in op.outputs if each.label]
        return value.label or (later[0].label if later else self._roles.name_of(value))

    def outlier(self) -> Explanation | None:
        """Elements of the batch that are far larger than most samples' largest."""
        starts = [value for value in self._behind if is_real(value) and self._roles.starts_the_batch(value)]
        for value in sorted(starts, key=lambda each: -each.peak)[:3]:
            data = self._experiments.array(value).data
            sizes = np.where(np.isfinite(data), np.abs(data), 0)
            peaks = sizes.reshape(len(sizes), -1).max(axis=1) if sizes.ndim and len(sizes) > 2 else sizes.ravel()
            usual = float(np.median(peaks)) if peaks.size else 0.0
            if value.peak >= _OUTLIER * max(usual, 1.0) and usual > 0:
                finding = explain(
                    CauseKind.BATCH, "outlier", None, self._roles.name_of(value), peak=value.peak, usual=usual
                )
                finding.value, finding.mask = value, sizes >= min(value.peak, _OUTLIER * usual)
                return finding
        return None

    def of_this_step(self, failing: FailingInput, culprit: Op) -> Explanation | None:
        """Follow the largest input back for as long as it is large."""
        value, amplifier, products = failing.value, culprit, 0
        while failing.mode is FailureMode.HUGE and value.peak >= _LARGE:
            if self._roles.starts_the_batch(value):
                return explain(CauseKind.BATCH, "large_batch", None, self._roles.name_of(value), peak=value.peak)
            if value.producer is None:
                if self._roles[value] is InputKind.WEIGHT and _is_too_large_a_weight(value, culprit):
                    return explain(CauseKind.WEIGHTS, "large_weight", None, self._roles.name_of(value), peak=value.peak)
                if self._roles[value] not in (InputKind.WEIGHT, InputKind.GRADIENT, InputKind.TABLE):
                    return None
                break
            amplifier = value.producer
            products += amplifier.name in traits.DENSE
            given = [each for each in [*amplifier.inputs, *amplifier.inner.values()] if is_real(each)]
            if not given:
                break
            value = max(given, key=lambda each: each.peak)
        if products >= _CHAIN or amplifier.name == "rnn":
            return None
        if failing.mode is FailureMode.TINY and self._roles[failing.value] == InputKind.BATCH:
            return None
        finding = self._too_narrow(failing.value, culprit, float(np.abs(failing.elements).max()))
        finding.path = [] if amplifier is culprit else [amplifier]
        return finding

    def _too_narrow(self, value: Value, culprit: Op, size: float) -> Explanation:
        dtype = culprit.outputs[0].dtype if culprit.outputs[0].dtype in FLOAT_TYPES else value.dtype
        return explain(CauseKind.ROUNDING, "too_narrow", culprit, dtype=dtype, size=size, limit=FLOAT_TYPES[dtype][1])


def _is_too_large_a_weight(weight: Value, culprit: Op) -> bool:
    """float16 overflows on weights that are only somewhat large, and then the type is to blame."""
    return weight.peak > _LARGE**2 or culprit.outputs[0].dtype != "float16"

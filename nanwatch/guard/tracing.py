"""Decides in which steps every op is traced as it runs."""

from __future__ import annotations

from ..capture.recorder import Recorder
from ..capture.registry import Registry
from ..replay.tracer import Tracer
from ..replay.values import Keep
from .model import WatchedModel


class Tracing:
    """Has every step traced at level "op", and a few steps after a layer has given out a harmless NaN."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._models: list[WatchedModel] = []

    def follow(self, model: WatchedModel) -> None:
        """Trace the next steps, if the model needs that."""
        if _needs_trace(model) and model not in self._models:
            self._models.append(model)

    def forget(self, model: WatchedModel) -> None:
        self._models = [other for other in self._models if other is not model]

    def begin(self, recorder: Recorder, keep: Keep) -> Tracer:
        """Have every op traced, until the trace is renewed."""
        tracer = Tracer(self._registry.layers, is_live=True, keep=keep)
        recorder.begin_trace(tracer)
        return tracer

    def renew(self, recorder: Recorder) -> None:
        """Close the recorder's trace, and begin a new one if a model needs it. Inside a call, do nothing."""
        if recorder.running is not None:
            return
        recorder.close_trace()
        if not self._models:
            return
        self._models = [model for model in self._models if _needs_trace(model)]
        for model in self._models:
            model.allowances.count_trace()
        if any(model.options.level == "op" for model in self._models):
            self.begin(recorder, Keep.FORWARD)
        elif self._models:
            self.begin(recorder, Keep.NON_FINITE)


def _needs_trace(model: WatchedModel) -> bool:
    if model.is_detached:
        return False
    return model.options.level == "op" or model.allowances.needs_traces

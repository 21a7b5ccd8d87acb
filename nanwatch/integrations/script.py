"""Watches whatever a script under `nanwatch run` trains or, as long as it trains nothing, predicts with."""

from __future__ import annotations

import gc
import multiprocessing.util
import os
import weakref
from types import FrameType
from typing import Any, Sequence

import paddle

from ..core.interruptions import is_interruption
from ..core.sites import stack_frames
from ..errors import brief
from ..framework import distributed
from ..framework.exported.loaded import is_loaded
from ..framework.layers import Layer, is_built
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.predictors import intercept_predictors
from ..framework.tensors import Tensor
from ..guard import handle
from ..messages import say
from ..options import Options
from ..report.notices import suppress_internal_errors, warn
from ..settings import keywords_for
from ..storage import folder
from ..watch import Watch
from .loops import loop_in
from .predictor import PredictorWatch
from .static_graph import warn_at_first_static_run
from .trainer import ScriptCallback, is_trainer


class _ScriptDiscovery(handle.Discovery):
    """Begins a watch of each model that the script trains."""

    def __init__(self) -> None:
        self._given_up: weakref.WeakSet[Layer] = weakref.WeakSet()
        self._searched_for: set[str] = set()  # weights, by Paddle's name for them
        self._looked_at: weakref.WeakSet[Layer] = weakref.WeakSet()
        self._predictions: list[handle.Handle] = []
        self._is_training = False

    def before_call(self, layer: Layer) -> None:
        """End the watches of predictions when training begins. The model that is trained then gets a new watch."""
        if self._is_training or not _may_be_trained(layer):
            return
        self._is_training = layer.training or handle.has_run_backward()
        for prediction in list(self._predictions):
            if self._is_training or prediction.watches(distributed.unwrap(layer)):
                self._predictions.remove(prediction)
                prediction.drop()

    def on_call(self, layer: Layer) -> None:
        inner = distributed.unwrap(layer)
        if handle.is_watched_layer(inner) or inner in self._given_up:
            return
        if _may_be_trained(inner):
            self._watch(layer, inner, only_predicts=False)
        elif inner not in self._looked_at and (inner.parameters() or is_loaded(inner)):
            # The weights of a model that is not trained are read once. If they are bad, that explains its outputs.
            self._looked_at.update(inner.sublayers(include_self=True))
            if not _warn_of_bad_weights(inner) and self._watches_predictions_of(inner):
                self._watch(layer, inner, only_predicts=True)

    def _watches_predictions_of(self, layer: Layer) -> bool:
        """Return whether to watch a model that is not trained. Ranks must agree on their watches, so they do not."""
        if any(handle.is_watched_layer(each) for each in layer.sublayers()):
            return False
        if self._is_training or handle.has_run_backward():
            return False
        return paddle.distributed.get_world_size() == 1 and paddle.io.get_worker_info() is None

    def on_weights(self, weights: Sequence[Tensor]) -> None:
        """Search all of the program's objects for the layers that hold these weights, and look at the largest first."""
        new = {}
        for weight in weights:
            if weight.persistable and weight.name not in self._searched_for and not handle.is_watched_weight(weight):
                new[id(weight)] = weight
        if not new:
            return
        self._searched_for.update(weight.name for weight in new.values())
        layers = [each for each in gc.get_objects() if issubclass(type(each), Layer) and is_built(each)]
        owners = [layer for layer in layers if any(id(weight) in new for weight in layer.parameters())]
        for owner in sorted(owners, key=lambda layer: -len(layer.sublayers())):
            self.on_call(owner)

    def on_load(self, layer: Layer) -> None:
        self._looked_at.difference_update(layer.sublayers(include_self=True))

    def on_save(self, content: Any, layer: Layer | None) -> None:
        if layer is not None:
            _warn_of_bad_weights(layer)
            return
        names = handle.bad_weights_in(content)
        if names:
            warn(say("run.bad_save", name=names[0], count=len(names)))

    def _watch(self, wrapper: Layer, layer: Layer, only_predicts: bool) -> None:
        frames = list(stack_frames())
        callers = _objects_running(frames)
        model = _outermost_holder(layer, callers)
        loop, config = loop_in(frames)
        keywords = keywords_for({}, config)
        if keywords is None:
            folder.notify("off")
            self._given_up.update(model.sublayers(include_self=True))
            return
        trainers = [caller for caller in callers if is_trainer(caller)]
        callback = None
        if trainers and not only_predicts:
            callback = ScriptCallback()
            loop = callback.loop
        if model is layer:
            model = wrapper
        try:
            attachment = handle.Attachment(loop, adopts_optimizers=True, is_automatic=True, only_predicts=only_predicts)
            watched = handle.Handle(Watch(Options(**keywords)), model, attachment=attachment)
        except Exception as error:
            if is_interruption(error):
                raise
            self._given_up.add(layer)
            warn(say("run.cannot_watch", model=type(layer).__name__, error=brief(error)))
            return
        if only_predicts:
            self._predictions = [*(each for each in self._predictions if each.is_watching), watched]
            return
        if callback is not None:
            with suppress_internal_errors("watch of the Trainer"):
                callback.join(trainers[0], watched)


def _may_be_trained(layer: Layer) -> bool:
    """Return whether a call of the layer, made now, could give its weights gradients."""
    return paddle.is_grad_enabled() and not all(weight.stop_gradient for weight in layer.parameters())


def _objects_running(frames: Sequence[FrameType]) -> list[Any]:
    """List the objects whose methods are running, innermost first. One that is still being built does not count."""
    return [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name != "__init__"]


def _outermost_holder(layer: Layer, callers: Sequence[Any]) -> Layer:
    """Find the model of a layer. `model.forward(x)` is no layer call, so the model may be further up the stack."""
    for caller in reversed(callers):
        if isinstance(caller, Layer) and any(each is layer for each in caller.sublayers()):
            return caller
    return layer


def _warn_of_bad_weights(layer: Layer) -> bool:
    """Warn if the layer has non-finite weights, and return whether it has."""
    with suppress_internal_errors("check of the weights"), unobserved():
        names = handle.bad_weights_of(layer)
        if names:
            warn(say("run.bad_weights", model=type(layer).__name__, name=names[0], count=len(names)))
            return True
    return False


def watch_everything() -> None:
    """Watch what this process trains, and what each process that it forks does."""
    _start()
    warn_at_first_static_run(Patches())
    intercept_predictors(Patches(), PredictorWatch().after_run)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start)
    multiprocessing.util.register_after_fork(handle, _run_exit_handler_in_child)


def _start() -> None:
    handle.discover_with(_ScriptDiscovery())


def _run_exit_handler_in_child(_: object) -> None:
    """Have the watches ended in a process that multiprocessing has forked. It runs no exit handlers but its own."""
    multiprocessing.util.Finalize(None, handle.at_exit, exitpriority=0)

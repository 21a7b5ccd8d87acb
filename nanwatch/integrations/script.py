"""Under `nanwatch run`: watches whatever the script trains, and speaks up about what it cannot watch."""

from __future__ import annotations

import gc
import multiprocessing.util
import os
import weakref
from typing import Any, Sequence

import paddle

from ..capture.inventory import Inventory, bound_tensors
from ..capture.record import ScanGroup, TensorRole
from ..core.interruptions import is_interruption
from ..core.sites import stack_frames
from ..errors import brief
from ..framework import distributed
from ..framework.layers import Layer, is_built
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor
from ..guard import lifecycle, saved_state
from ..guard.allowances import may_start_so
from ..guard.harm import find_harm
from ..messages import say
from ..options import Options
from ..report.notices import suppress_internal_errors, warn
from ..scan.choose import scan_now
from ..settings import keywords_for
from ..storage import folder
from ..watch import Watch
from .loops import loop_in
from .trainer import is_trainer, stay_ahead_of_loss_check


class _Discovery:
    """Is shown each layer that is about to be called, and is not watched."""

    def __init__(self) -> None:
        self._given_up: weakref.WeakSet[Layer] = weakref.WeakSet()
        self._searched_for: set[str] = set()  # weights, by Paddle's name for them
        self._looked_at: weakref.WeakSet[Layer] = weakref.WeakSet()

    def __call__(self, wrapper: Layer) -> None:
        layer = distributed.unwrap(wrapper)
        if lifecycle.hooks().session.registry.find(layer) or layer in self._given_up:
            return
        weights = layer.parameters()
        if paddle.is_grad_enabled() and not all(weight.stop_gradient for weight in weights):
            self._watch(wrapper, layer)
        elif weights:
            self._look_at_weights(layer)

    def on_weights(self, weights: Sequence[Tensor]) -> None:
        """They are in use with no layer call: in a compiled program, or in a `forward` that is called directly."""
        registry = lifecycle.hooks().session.registry
        new = {id(each): each for each in weights if each.persistable and each.name not in self._searched_for}
        new = {key: each for key, each in new.items() if registry.slot_of(each) is None}
        if not new:
            return
        self._searched_for.update(each.name for each in new.values())
        layers = [each for each in gc.get_objects() if issubclass(type(each), Layer) and is_built(each)]
        owners = [layer for layer in layers if not new.keys().isdisjoint(map(id, layer.parameters()))]
        for layer in sorted(owners, key=lambda owner: -len(owner.sublayers())):
            self(layer)

    def _watch(self, wrapper: Layer, layer: Layer) -> None:
        # `model.forward(x)` is no layer call, so the model may be further up the stack than its first layer.
        frames = list(stack_frames())
        owners = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name != "__init__"]
        holders = [each for each in owners if isinstance(each, Layer) and any(x is layer for x in each.sublayers())]
        loop, config = loop_in(frames)
        keywords = keywords_for({}, config)
        if keywords is None:
            folder.notify("off")
            self._given_up.update((holders[-1] if holders else layer).sublayers(include_self=True))
            return
        try:
            model = lifecycle.begin(Watch(Options(**keywords)), holders[-1] if holders else wrapper, is_automatic=True)
        except Exception as error:
            if is_interruption(error):
                raise
            self._given_up.add(layer)
            warn(say("run.cannot_watch", model=type(layer).__name__, error=brief(error)))
            return
        model.loop = loop
        trainer = next(filter(is_trainer, owners), None)
        if trainer is not None:
            stay_ahead_of_loss_check(trainer, model)

    def _look_at_weights(self, layer: Layer) -> None:
        """A model that is not trained is not watched, but its weights are read once."""
        if layer not in self._looked_at:
            self._looked_at.update(layer.sublayers(include_self=True))
            _warn_of_bad_weights(layer)

    def on_load(self, layer: Layer) -> None:
        self._looked_at.difference_update(layer.sublayers(include_self=True))


def _warn_of_bad_weights(layer: Layer) -> None:
    with suppress_internal_errors("check of the weights"), unobserved():
        inventory = Inventory(layer)
        slots, found = bound_tensors([*inventory.parameters, *(slot for slot in inventory.state if slot.is_buffer)])
        harms = find_harm([ScanGroup(TensorRole.WEIGHT, found, inventory, slots)], [scan_now(found)])
        names = [harm.name for harm in harms if not may_start_so(harm)]
        if names:
            warn(say("run.bad_weights", model=type(layer).__name__, name=names[0], count=len(names)))


def _warn_of_bad_save(content: Any, layer: Layer | None) -> None:
    """Of state that no watch covers. Only parameters are surely weights."""
    if layer is not None:
        _warn_of_bad_weights(layer)
        return
    weights = {str(key): each for key, each in saved_state.entries_in(content) if getattr(each, "persistable", False)}
    group = ScanGroup(TensorRole.WEIGHT, list(weights.values()), names=list(weights))
    names = [harm.name for harm in find_harm([group], [scan_now(group.tensors)]) if not may_start_so(harm)]
    if names:
        warn(say("run.bad_save", name=names[0], count=len(names)))


def _note_static_graph(enable_static: Any) -> Any:
    folder.notify("static")
    return enable_static()


def watch_everything() -> None:
    _start()
    Patches().wrap(paddle, "enable_static", _note_static_graph)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start)
    # A process that multiprocessing has forked runs no exit handlers but its own.
    multiprocessing.util.register_after_fork(
        lifecycle, lambda _: multiprocessing.util.Finalize(None, lifecycle.at_exit, exitpriority=0)
    )


def _start() -> None:
    hooks, discovery = lifecycle.hooks(), _Discovery()
    hooks.discover, hooks.session.registry.on_weights = discovery, discovery.on_weights
    hooks.updates.on_unwatched_save, hooks.updates.on_unwatched_load = _warn_of_bad_save, discovery.on_load
    hooks.session.thread()

"""Holds what is known of the running program. Checks read it and change it; it decides nothing."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, Iterable

from ..capture.inventory import Inventory
from ..capture.registry import Registry
from ..core.threads import copy_of_shared
from ..framework import gpu
from ..framework.layers import Layer
from ..messages import say
from ..report.notices import warn
from ..watch import StepCounter
from .discovery import Discovery
from .gradients import GradientTracker
from .model import WatchedModel
from .optimizers import Optimizers
from .recovery.clean_copies import CleanCopies
from .thread_state import ThreadState
from .tracing import Tracing


class _Local(threading.local):
    """The state of the present thread. Only a thread that attaches, calls a model or runs backward has one.

    So the ops of a data loader's threads are never taped.
    """

    thread: ThreadState | None = None


class Program:
    """The program's watched models, with its optimizers, gradients and threads.

    `on_backward` is given each backward that runs inside a layer call.
    """

    def __init__(self, on_backward: Callable[..., Any]) -> None:
        self.registry = Registry()
        self.models: dict[Inventory, WatchedModel] = {}  # never changed in place: a finalizer may end a watch any time
        self.optimizers = Optimizers(self.registry, lambda: self.models)
        self.gradients = GradientTracker()
        self.tracing = Tracing(self.registry)
        self.discovery = Discovery()
        self.clean_copies = CleanCopies()
        self.local = _Local()
        self.steps = StepCounter()  # of backward calls, which all watches share
        self.updates = 0  # of any optimizer
        self.thread_error: BaseException | None = None  # that ended a training thread, if no step has come since
        self._threads: weakref.WeakKeyDictionary[ThreadState, None] = weakref.WeakKeyDictionary()
        self._on_backward = on_backward
        self._has_met_graph_capture = False

    def thread(self) -> ThreadState:
        """Return the state of the present thread, and begin to tape that thread if it is new."""
        thread = self.local.thread
        if thread is None:
            thread = ThreadState(self.registry, self.gradients, self._on_backward)
            self.local.thread = thread
            self._threads[thread] = None
            self.tracing.renew(thread.recorder)
        return thread

    def threads(self) -> list[ThreadState]:
        return list(copy_of_shared(self._threads))

    def models_free_here(self) -> list[WatchedModel]:
        """List the watched models, without those that another thread may be training right now."""
        return [model for model in self.models.values() if not model.inventory.is_in_use_elsewhere]

    def models_of(self, inventories: Iterable[Inventory]) -> list[WatchedModel]:
        """List the watched models of these inventories, each once and in their order."""
        models = {}
        for inventory in inventories:
            if inventory in self.models:
                models[inventory] = self.models[inventory]
        return list(models.values())

    def models_in(self, layer: Layer) -> list[WatchedModel]:
        """List the watched models that hold the layer, or any layer below it."""
        infos = [self.registry.find(each) for each in layer.sublayers(include_self=True)]
        return self.models_of(info.inventory for info in infos if info is not None)

    def add(self, model: WatchedModel) -> None:
        model.watch.count_with(self.steps)
        self.models = {**self.models, model.inventory: model}
        self.registry.add(model.inventory)
        if model.options.may_skip:
            self.gradients.prepare_for_skips()
        recorder = self.thread().recorder
        self.tracing.follow(model)
        if model.options.level == "op" and recorder.trace is None:
            self.tracing.renew(recorder)

    def remove(self, model: WatchedModel) -> None:
        self.models = {inventory: other for inventory, other in self.models.items() if other is not model}
        self.tracing.forget(model)
        self.registry.remove(model.inventory)
        for thread in self.threads():
            thread.undo.forget(model.inventory)

    @property
    def is_discovering(self) -> bool:
        """Whether this is a process of `nanwatch run`, which must hear of layers even while none is watched."""
        return type(self.discovery) is not Discovery

    def discover_with(self, discovery: Discovery) -> None:
        self.discovery = discovery
        self.registry.report_weights_to(discovery.on_weights)

    def count_step(self) -> None:
        self.steps.advance()
        self.thread_error = None

    def count_update(self) -> None:
        self.updates += 1

    def note_end_of_training(self, error: BaseException) -> None:
        """Remember the exception that has ended the training thread. The main thread may still end normally."""
        self.thread_error = error

    def is_capturing_graph(self) -> bool:
        """Return whether a CUDA graph is being captured. Nothing may be launched or waited for meanwhile."""
        if not gpu.is_capturing():
            return False
        if not self._has_met_graph_capture:
            self._has_met_graph_capture = True
            warn(say("graph_capture"))
        return True

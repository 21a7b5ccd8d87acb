"""Which models are watched, and which layer belongs to which."""

from __future__ import annotations

import weakref
from typing import Any, Iterable

from ..framework import optimizers
from ..framework.layers import is_builtin
from .inventory import LayerInfo
from .subject import Alarm, Subject
from .weights import Weights


class Roster:
    def __init__(self) -> None:
        self.subjects: list[Subject] = []  # replaced and never changed: a finalizer may end a watch at any moment
        self.layers: dict[int, LayerInfo] = {}  # by the id of the layer
        self.weights: dict[Subject, Weights] = {}
        self.traces_ops = False
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trained: weakref.WeakKeyDictionary[Any, list[Subject]] = weakref.WeakKeyDictionary()

    def add(self, subject: Subject) -> None:
        self.subjects = [*self.subjects, subject]
        self.weights[subject] = Weights(subject)
        self._index()

    def remove(self, subject: Subject) -> None:
        self.subjects = [other for other in self.subjects if other is not subject]
        self.weights.pop(subject).close()
        self._index()

    def still_watched(self, subjects: Iterable[Subject]) -> list[Subject]:
        return [subject for subject in dict.fromkeys(subjects) if subject in self.weights]

    def find(self, layer: Any) -> LayerInfo | None:
        info = self.layers.get(id(layer))
        return info if info is not None and info.ref() is layer else None

    def owners_of(self, tensors: Iterable[Any]) -> list[Subject]:
        ids = set(map(id, tensors))
        return [subject for subject in self.subjects if not ids.isdisjoint(subject.inventory.tensor_ids)]

    def refresh(self, subject: Subject) -> None:
        """The model has gained or lost layers or tensors."""
        subject.snapshot_shapes.clear()
        subject.inventory.refresh()
        self._index()

    def meet(self, subject: Subject, stranger: Any) -> None:
        """The model has called an unknown layer, which may be a new part of it. Without parameters, once per class."""
        mark = stranger if stranger.parameters(include_sublayers=False) else type(stranger)
        if mark not in self._strangers and subject in self.weights:
            self._strangers.add(mark)
            self.refresh(subject)

    def trained_by(self, optimizer: Any) -> list[Subject]:
        if optimizer not in self._trained:
            parameters = optimizers.parameters_of(optimizer)
            subjects = self.owners_of(parameters)
            for subject in subjects:
                if subject.adopts_optimizers:
                    subject.add_optimizer(optimizer)
            if subjects and optimizer in subjects[0].optimizers:
                subjects[0].inventory.adopt(each for each in parameters if not self.owners_of([each]))
            self._trained[optimizer] = subjects
        return self._trained[optimizer]

    def bad_weights(self, subjects: Iterable[Subject], afresh: bool = False, wait: bool = True) -> Alarm | None:
        """The result of the scans of these models' weights. `afresh` adds one, for a write that went unseen."""
        for subject in self.still_watched(subjects):
            weights = self.weights[subject]
            alarm = weights.poll(wait)
            if not alarm and afresh and not subject.is_ruined:
                weights.scan_parameters()
                alarm = weights.poll(True)
            if alarm:
                weights.loaded()  # if the user goes on without mending them, say so again
                return alarm
        return None

    def _index(self) -> None:
        found: dict[int, LayerInfo] = {}
        for subject in self.subjects:
            for info in subject.inventory.layers.values():
                info.column, info.now = subject.logbook.column_of(info.name), subject.logbook.journal.now
            found.update(subject.inventory.layers)
        for subject in self.subjects:  # a model inside another stays its own watch's
            model = subject.inventory.model()
            if model is not None:
                root = found[id(model)] = subject.inventory.layers[id(model)]
                code = getattr(type(model).forward, "__code__", None)
                if code and not is_builtin(
                    model
                ):  # `model.forward(x)` is no layer call; its ops are known by their code
                    found[id(code)] = root
        self.layers.update(found)
        for key in set(self.layers) - set(found):
            del self.layers[key]
        self.traces_ops = any(subject.options.level == "op" for subject in self.subjects)
        self._trained.clear()

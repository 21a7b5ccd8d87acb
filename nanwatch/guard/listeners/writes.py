"""Listens to loads, and to other writes to weights and buffers outside any layer call.

Safety does not rest on this, since the state is scanned at fixed points anyway. It gives a report the line of a write.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ...capture.inventory import TensorSlot
from ...capture.provenance import Way
from ...core.sites import user_site
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework.collectives import Collective
from ...framework.layers import Layer, buffers_of
from ...framework.observers import unobserved
from ...framework.optimizers import Optimizer
from ...framework.tensors import Tensor
from ...report.notices import suppress_internal_errors
from .. import saved_state
from ..model import WatchedModel
from ..session import Session
from .early_vote import vote_early


class WriteListener:
    """Notes each write in its model, so that the weights are checked before their next use."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._program = session.program
        self._registry = session.program.registry
        self._provenance = session.program.registry.provenance

    @property
    def _is_before_training(self) -> bool:
        return self._program.steps.count == 0

    def before_write(self, tensor: Tensor | None) -> None:
        """Note that an in-place op or a collective is about to write to the tensor."""
        __tracebackhide__ = True
        slots = []
        with suppress_internal_errors("check of the weights"):
            slots = self._registry.slots_sharing(tensor)
        if self._is_before_training and not slots and self._provenance.of(tensor) is not None:
            self._provenance.note(tensor, Way.SET)
        for slot in slots:
            self._before_write_to(slot)

    def _before_write_to(self, slot: TensorSlot) -> None:
        __tracebackhide__ = True
        tensor = slot.fetch()
        if self._is_before_training:
            self._provenance.note(tensor, Way.SET)
        if slot.is_buffer or (slot.is_state and tensor.stop_gradient):
            return  # the recorder copies it, and the step's own check covers it
        model = self._program.models[slot.layer.inventory]
        thread = self._program.thread()
        self._session.run_late_check()
        is_trainable = not tensor.stop_gradient
        if is_trainable and model.has_new_gradients:  # this is an update by hand
            if model.was_updated_by_optimizer:
                model.note_write_before_update()
            else:
                vote_early(self._session, model, is_by_hand=True)
            model.note_write(WeightWrite(WriteKind.UPDATED, model.last_step, user_site()))
            thread.undo.after_overwrite(model.inventory)
        else:
            model.note_write(WeightWrite(WriteKind.WRITTEN, model.step, user_site()))
            if is_trainable:
                model.note_other_weights()
        thread.note_write_to_weights()

    def on_collective(self, spec: Collective, args: tuple) -> None:
        __tracebackhide__ = True
        for tensor in spec.written(args):
            self.before_write(tensor)

    def on_raw_write(self) -> None:
        """Note a write to memory whose tensor is not known. It may have gone to any model."""
        __tracebackhide__ = True
        if self._program.local.thread is None:
            return
        self._session.run_late_check()
        self._provenance.note_raw_write()
        for model in self._program.models.values():
            if model.unscanned_write is None:
                model.note_write(WeightWrite(WriteKind.WRITTEN, model.step, user_site()))

    def on_rebind(self, layer: Layer, name: str, tensor: Tensor) -> None:
        """Note that a buffer is about to be bound to another tensor."""
        with suppress_internal_errors("recorder"):
            slot = self._registry.rebind(buffers_of(layer)[name], tensor)
            if slot is not None:
                self._program.thread().recorder.record_rebinding(slot, tensor)

    def on_new_tensor(self, tensor: Tensor) -> None:
        """Note the line that gives a layer a weight or a buffer. Once training has begun, that is a step's own work."""
        if self._is_before_training and self._provenance.of(tensor) is None:
            self._provenance.note(tensor, Way.BUILT)

    def on_file_read(self, path: Any, content: Any) -> None:
        with suppress_internal_errors("check of the weights"):
            self._provenance.note_file(path, [value for _, value in saved_state.entries_in(content)])

    def before_load(self) -> None:
        __tracebackhide__ = True
        self._session.run_late_check()

    def on_load(self, layer: Layer, given: Any) -> None:
        """Note that a state dict has been loaded into the layer."""
        with suppress_internal_errors("check of the weights"):
            self._program.discovery.on_load(layer)
            if isinstance(given, Mapping):
                with unobserved():
                    named = {**dict(layer.named_parameters()), **dict(layer.named_buffers())}
                    self._provenance.note_load(named, given)
            self._note_load(self._program.models_in(layer))

    def on_load_in_place(self, content: Any, path: Any) -> None:
        """Note that the tensors in `content` have been filled from a distributed checkpoint."""
        with suppress_internal_errors("check of the weights"), unobserved():
            inventories = []
            has_optimizer_state = False
            for _, value in saved_state.entries_in(content):
                slots = []
                if isinstance(value, Tensor):
                    slots = self._registry.slots_sharing(value)
                if not slots:
                    has_optimizer_state = True
                for slot in slots:
                    self._provenance.note(slot.fetch(), Way.LOADED, saved_state.path_of(path))
                    inventories.append(slot.layer.inventory)
            self._note_load(self._program.models_of(inventories))
            if has_optimizer_state:
                for optimizer in self._program.optimizers.known():
                    self.on_optimizer_load(optimizer, content)

    def _note_load(self, models: Sequence[WatchedModel]) -> None:
        thread = self._program.thread()
        for model in models:
            model.note_write(WeightWrite(WriteKind.LOADED, model.step, user_site()))
            model.note_other_weights()
            thread.undo.after_overwrite(model.inventory)
            thread.recorder.end_step()
            self._program.tracing.renew(thread.recorder)

    def on_optimizer_load(self, optimizer: Optimizer, given: Any) -> None:
        self._program.optimizers.record_of(optimizer).note_load(WeightWrite(WriteKind.LOADED, 0, user_site()))

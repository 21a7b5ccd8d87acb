"""Has each save checked before a file is touched, so that no checkpoint is poisoned and none is replaced by half."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, Dict, List

from ...capture.record import ScanGroup, TensorRole
from ...framework import tensors
from ...framework.events import IN_SAVE
from ...framework.layers import Layer
from ...framework.observers import current, observing, unobserved
from ...report.notices import suppress_internal_errors
from .. import saved_state, scan_groups
from ..checks.save import SaveCheck
from ..model import WatchedModel
from ..session import Session

_Saved = Dict[WatchedModel, List[ScanGroup]]  # what a save holds of each model


class SaveListener:
    """Finds the watched state in what is about to be saved."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._program = session.program

    def before_save(self, content: Any, target: Any) -> None:
        __tracebackhide__ = True
        self._check(content, target)

    def on_export(self, layer: Layer, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._check(layer.state_dict(), target, layer)
        return run()

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        clean = self._check(content, target)
        with observing(IN_SAVE):
            result = run()
        path = saved_state.path_of(target)
        if path is not None and clean:
            with suppress_internal_errors("journal"):
                self._program.clean_copies.note_written(path)
                for model, groups in clean.items():
                    if any(map(saved_state.holds_whole_model, groups)):
                        name_for = model.attachment.loop.checkpoint_at
                        model.history.note_checkpoint(path, name_for, self._program.steps.count)
        return result

    def _check(self, content: Any, target: Any, exported: Layer | None = None) -> _Saved:
        """Check the content. Return what it holds of each watched model whose clean weights are in it."""
        __tracebackhide__ = True
        saved: _Saved = {}
        with suppress_internal_errors("check of a save"), unobserved():
            saved = self._watched_state(content)
        if not saved:
            with suppress_internal_errors("check of a save"), unobserved():
                self._program.discovery.on_save(content, exported)
            return {}

        # The update that made a value says more than the save that meets it, so the waiting checks go first. But a
        # signal handler may save from the middle of nanwatch's own work, and they cannot run there.
        if current.observer.is_watching and self._program.local.thread is not None:
            self._session.settle(self._models_of_this_checkpoint(saved))
        path = saved_state.path_of(target)
        outcome = self._session.run_check(self._seal(saved, path))

        with_weights = []
        for model, groups in saved.items():
            if _holds_optimizer_state(groups):
                model.note_saved_optimizer()
            if outcome is None and any(map(saved_state.holds_weights, groups)):
                with_weights.append(model)
        if with_weights and path is not None:
            self._program.clean_copies.note_clean_save(path)
        return {model: saved[model] for model in with_weights}

    def _watched_state(self, content: Any) -> _Saved:
        program = self._program
        entries = list(saved_state.entries_in(content))
        saved = {}
        for model in program.models.values():
            if model.is_detached:
                continue
            program.registry.refresh_if_stale(model.inventory, surely=True)
            candidates = saved_state.without_other_models(entries, model.inventory, program.registry)
            groups = saved_state.watched_state(candidates, model.inventory, self._storages_of_optimizer_state(model))
            if groups:
                saved[model] = groups
        return self._without_other_threads(saved, entries)

    def _without_other_threads(self, saved: _Saved, entries: list[saved_state.SavedEntry]) -> _Saved:
        """Take copies that fit several models for those of this thread's own model, if it has one among them."""
        if all(model.inventory.is_in_use_elsewhere for model in saved):
            return saved
        owners = self._program.registry.owners_of(value for _, value in entries)
        kept = {}
        for model, groups in saved.items():
            if model.inventory in owners or not model.inventory.is_in_use_elsewhere:
                kept[model] = groups
        return kept

    def _storages_of_optimizer_state(self, model: WatchedModel) -> set[int]:
        storages: set[int] = set()
        for group in scan_groups.optimizer_state(model, self._program.optimizers.known()):
            storages.update(tensors.storage(tensor) for tensor in group.tensors)
        return storages - {0}

    def _models_of_this_checkpoint(self, saved: _Saved) -> list[WatchedModel]:
        """List the saved models, and the others that this thread trains. Their files are likely to follow."""
        thread = self._program.thread()
        others = [model for model in self._program.models.values() if model.training_thread is thread]
        return list(dict.fromkeys([*saved, *others]))

    def _seal(self, saved: _Saved, path: str | None) -> SaveCheck:
        groups = []
        for own_groups in saved.values():
            groups += own_groups
        with suppress_internal_errors("check of a save"), unobserved():
            if path is not None and os.path.exists(path):
                for model, own_groups in saved.items():
                    groups += self._other_half(model, own_groups, Path(path))
        with unobserved():
            return SaveCheck.seal(self._program, list(saved), groups, path)

    def _other_half(self, model: WatchedModel, saved: list[ScanGroup], path: Path) -> list[ScanGroup]:
        """List the state that belongs beside the file. If that cannot be saved, the old file must stay too."""
        if any(map(saved_state.holds_weights, saved)):
            if model.has_saved_optimizer or path.with_suffix(".pdopt").exists():
                return scan_groups.optimizer_state(model, self._program.optimizers.known())
        elif _holds_optimizer_state(saved):
            return scan_groups.whole_model(model)
        return []


def _holds_optimizer_state(groups: list[ScanGroup]) -> bool:
    return any(group.role is TensorRole.OPTIMIZER for group in groups)

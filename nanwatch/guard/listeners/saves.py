"""Checks what is about to be saved, so that no checkpoint is poisoned and none is replaced by half."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...capture.record import ScanGroup, TensorRole, Trigger
from ...core.sites import user_site
from ...framework import tensors
from ...framework.observers import current, unobserved
from ...report.notices import suppress_internal_errors
from .. import fixed_points, saved_state
from ..checks import backward
from ..checks.check import Check
from ..model import WatchedModel
from ..session import Session


class SaveGuard:
    """Raises before a file is touched."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def check(self, content: Any, target: Any) -> list[WatchedModel] | None:
        """Return the watched models whose weights the content holds. None if it holds no watched state at all."""
        __tracebackhide__ = True
        session = self._session
        saved: dict[WatchedModel, list[ScanGroup]] = {}
        with suppress_internal_errors("check of a save"), unobserved():
            saved = self._watched_state(content)
        if not saved:
            return None
        # The update that made a value says more than the save that meets it. A signal handler may also save from the
        # middle of nanwatch's own work, where nothing that is put off can be judged.
        if current.observer.is_watching and session.local.thread is not None:
            session.settle(self._models_of_this_checkpoint(saved))
        path = saved_state.path_of(target)
        groups = [group for own in saved.values() for group in own]
        with suppress_internal_errors("check of a save"), unobserved():
            if path is not None and os.path.exists(path):
                for model, own in saved.items():
                    groups += self._other_half(model, own, Path(path))
        with unobserved():
            case = Check(backward.apart(Trigger.SAVE, session.thread().recorder, groups), list(saved))
        case.site = user_site()
        case.target = path
        session.judge(case)
        for model, own in saved.items():
            if any(group.role is TensorRole.OPTIMIZER for group in own):
                model.note_saved_optimizer()
        return [model for model, own in saved.items() if any(map(saved_state.holds_weights, own))]

    def _watched_state(self, content: Any) -> dict[WatchedModel, list[ScanGroup]]:
        session = self._session
        entries = list(saved_state.entries_in(content))
        saved = {}
        for model in session.models.values():
            if model.is_detached:
                continue
            session.registry.refresh_if_stale(model.inventory, surely=True)
            state = fixed_points.optimizer_state(model, session.optimizers.known())
            moments_at = {tensors.storage(tensor) for group in state for tensor in group.tensors} - {0}
            groups = saved_state.watched_state(entries, model.inventory, moments_at)
            if groups:
                saved[model] = groups
        return saved

    def _models_of_this_checkpoint(self, saved: dict[WatchedModel, list[ScanGroup]]) -> list[WatchedModel]:
        """List the saved models, and the others that this thread trains. Their files are likely to follow."""
        thread = self._session.thread()
        others = [model for model in self._session.models.values() if model.training_thread is thread]
        return list(dict.fromkeys([*saved, *others]))

    def _other_half(self, model: WatchedModel, saved: list[ScanGroup], path: Path) -> list[ScanGroup]:
        """List the state that belongs beside the file. If that cannot be saved, the old file must stay too."""
        if not any(map(saved_state.holds_weights, saved)):
            if any(group.role is TensorRole.OPTIMIZER for group in saved):
                return fixed_points.whole_model(model)
            return []
        if model.saves_optimizer or path.with_suffix(".pdopt").exists():
            return fixed_points.optimizer_state(model, self._session.optimizers.known())
        return []

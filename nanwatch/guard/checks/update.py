"""Checks all that an update is about to read: the gradients, the weights and the optimizer's state."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Sequence

from ...capture.record import ScanGroup, TensorRole, Trigger
from ...core.sites import user_site
from ...diagnose.diagnosis import diagnose_edited_gradients
from ...diagnose.incident import Harm
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework import optimizers
from ...framework.optimizers import Optimizer
from ...framework.tensors import Tensor
from ...messages import say
from ..model import WatchedModel
from ..program import Program
from ..undo.undone import Undone
from .check import Check, CheckResult, Sync, state_record
from .weights import blame_write, still_non_finite


@dataclass(frozen=True, eq=False)
class UpdateCheck(Check):
    """The last check before the weights move. A skip here undoes every step of the update."""

    optimizer: Optimizer | None = None
    optimizer_load: WeightWrite | None = None  # what filled the optimizer's state, if this is the first update since
    is_by_hand: bool = False

    @classmethod
    def seal(
        cls,
        program: Program,
        models: list[WatchedModel],
        groups: Sequence[ScanGroup],
        parameters: Sequence[Tensor],
        sync: Sync,
        optimizer: Optimizer | None = None,
        optimizer_load: WeightWrite | None = None,
        is_by_hand: bool = False,
    ) -> UpdateCheck:
        """Queue the scans of the groups. `parameters` are the optimizer's."""
        parameters = list(parameters)
        if sync.is_sync_point:  # a skip must drop all the gradients, and sharding gives the optimizer only some
            for model in models:
                _, trainable = model.inventory.trainable()
                parameters += trainable
        return cls(
            program=program,
            models=models,
            record=state_record(Trigger.UPDATE, program, groups),
            step=models[0].step,
            site=user_site(),
            parameters=parameters,
            sync=sync,
            optimizer=optimizer,
            optimizer_load=optimizer_load,
            is_by_hand=is_by_hand,
        )

    @property
    def is_state_set_by_program(self) -> bool:
        return True

    @property
    def is_update_by_hand(self) -> bool:
        return self.is_by_hand

    @functools.cached_property
    def _is_skipped_by_scaler(self) -> bool:
        """Whether a GradScaler has found an overflow. To ask waits for the device, so it comes after the scans."""
        return self.optimizer is not None and optimizers.scaler_found_overflow(self.optimizer)

    def is_allowed(self, harm: Harm) -> bool:
        if harm.role is TensorRole.GRADIENT:
            is_expected = self.model_of(harm.inventory).allowances.expects_bad_update
            if is_expected or self._is_skipped_by_scaler:
                return True
        return super().is_allowed(harm)

    def explain(self, result: CheckResult) -> CheckResult | None:
        result = still_non_finite(result)
        if not result.harms:
            return None
        if result.harms[0].role is TensorRole.GRADIENT:
            return result.diagnosed(diagnose_edited_gradients(self.incident(result.harms), self.site))
        # A write that was seen has had a check of its own.
        return blame_write(result, WeightWrite(WriteKind.UNSEEN, self.step), self.optimizer_load)

    def accept(self, result: CheckResult) -> None:
        if self.sync.is_sync_point:
            for model in self.models:
                model.note_clean_step()

    def drop_gradients(self) -> None:
        self.program.gradients.drop_all(self.parameters)

    def note_skip(self) -> None:
        super().note_skip()
        if self.sync.is_sync_point:
            for model in self.models:
                model.cancel_update()

    def undo(self, harms: Sequence[Harm]) -> Undone:
        return self.undo_entries(self.own_entries(harms), self.rescans(harms), whole_update=True)

    def describe_bad_weights(self) -> str:
        return say("state.not_updated")

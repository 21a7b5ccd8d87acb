"""Describes one call of an optimizer, and queues the scans of what it has written."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ..core.sites import Site
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..framework import optimizers
from ..framework.observers import unobserved
from ..framework.optimizers import Optimizer
from ..framework.tensors import Tensor
from ..report.notices import suppress_internal_errors
from . import scan_groups
from .checks.weights import WeightsCheck
from .model import WatchedModel
from .optimizers import WatchedOptimizer
from .program import Program


class Update(NamedTuple):
    """One call of an optimizer's `step` or `minimize`."""

    optimizer: Optimizer
    watched: WatchedOptimizer
    parameters: list[Tensor]
    run: Callable[[], Any]
    takes_closure: bool
    site: Site | None

    def seal_checks_of_written(self, program: Program) -> list[WeightsCheck]:
        """Queue the scans of all that the update has written. Return a check for each of its models."""
        checks = []
        with suppress_internal_errors("check of the weights"), unobserved():
            groups = scan_groups.written_by_update(self.watched, self.optimizer)
            for model in self.watched.models:
                own_groups = [group for group in groups if group.inventory is model.inventory]
                checks.append(WeightsCheck.seal(program, model, own_groups, self._write_to(model)))
        return checks

    def _write_to(self, model: WatchedModel) -> WeightWrite:
        name = type(self.optimizer).__name__
        rate = self.watched.rate_applied_by(self.optimizer)
        epsilon = optimizers.epsilon(self.optimizer)
        return WeightWrite(WriteKind.UPDATED, model.last_step, self.site, name, rate, epsilon)


class UpdateResult(NamedTuple):
    """Whether an update was made, what the optimizer's method returned, and the checks of what it wrote."""

    was_made: bool
    returned: Any = None
    checks: Sequence[WeightsCheck] = ()


LEFT_OUT = UpdateResult(was_made=False)

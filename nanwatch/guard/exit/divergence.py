"""Gives a rescue the state from before a blow-up, in place of its wreck."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Iterator, Sequence

from ...fault import Fault
from ..model import WatchedModel
from ..program import Program
from ..recovery import rollback
from .occasion import Divergence, Occasion
from .rescue_files import WRITE_ERRORS


def divergence_of(program: Program, models: Sequence[WatchedModel], stops: Sequence[Fault]) -> Divergence | None:
    """Find out whether the run had blown up. A stop's own onset comes first, since all ranks know that one."""
    blow_ups = [model.history.blow_ups.blow_up_at_end() for model in models]
    found = [Divergence(each.onset, each.good_tick) for each in blow_ups if each is not None]
    for fault in stops:
        if fault.onset is not None:
            same = [each for each in found if each.onset == fault.onset]
            tick_of_onset = program.steps.count - (models[0].step - fault.onset)
            return next(iter(same), Divergence(fault.onset, tick_of_onset - 1))
    if found:
        return found[0]
    if any(fault.cause.kind == "divergence" for fault in stops):
        return Divergence(onset=None, good_tick=None)
    return None


@contextlib.contextmanager
def before_divergence(program: Program, models: Sequence[WatchedModel], occasion: Occasion) -> Iterator[Occasion]:
    """Give the trained models their good snapshots for the length of the block, if all have one. Yield the occasion."""
    divergence = occasion.divergence
    if divergence is None or divergence.good_tick is None:
        yield occasion
        return
    trained = [model for model in models if model.trained_steps > 0]
    found = [rollback.target_of(program, model, divergence.good_tick, with_averages=False) for model in trained]
    targets = [target for target in found if target is not None]
    with contextlib.ExitStack() as stack:
        if targets and len(targets) == len(trained):
            try:
                for target in targets:
                    stack.enter_context(target.snapshot.swapped_in(target.state))
            except WRITE_ERRORS:
                stack.close()
            else:
                steps = [target.snapshot.step for target in targets]
                divergence = dataclasses.replace(divergence, snapshot_steps=steps)
                occasion = Occasion(steps[0], occasion.position, was_updating=False, divergence=divergence)
        yield occasion

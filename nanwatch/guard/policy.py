"""What to do about a fault, given what the watches ask for and what can be done."""

from __future__ import annotations

import enum
from typing import Iterable, NamedTuple

from ..capture.record import Trigger
from ..messages import say


class Action(enum.Enum):
    """From the mildest to the strictest."""

    WARN = "warn"
    SKIP = "skip"
    RAISE = "raise"


class Decision(NamedTuple):
    action: Action
    note: str | None = None  # why it is not what was asked for


class Circumstances(NamedTuple):
    trigger: Trigger
    weights_are_harmed: bool = False
    weights_have_moved: bool = False  # in the middle of an update that runs whole steps, as LBFGS does
    skips_in_a_row: int = 0
    max_skips: int = 0
    is_by_hand: bool = False


def decide(requests: Iterable[Action], circumstances: Circumstances) -> Decision:
    """Where one step harms several watched models, the strictest request holds."""
    action = max(requests, key=list(Action).index)
    if circumstances.trigger is Trigger.SAVE:
        return Decision(Action.RAISE)
    if action is not Action.SKIP or circumstances.trigger is Trigger.EVALUATION:
        return Decision(action)
    if circumstances.weights_are_harmed:
        return Decision(Action.RAISE, say("no_skip.weights"))
    if circumstances.trigger is Trigger.GRAD:
        return Decision(Action.RAISE, say("no_skip.grad"))
    if circumstances.is_by_hand:
        return Decision(Action.RAISE, say("no_skip.by_hand"))
    if circumstances.weights_have_moved:
        return Decision(Action.RAISE, say("no_skip.closure"))
    if circumstances.skips_in_a_row >= circumstances.max_skips:
        return Decision(Action.RAISE, say("no_skip.limit", count=circumstances.skips_in_a_row))
    return Decision(Action.SKIP)

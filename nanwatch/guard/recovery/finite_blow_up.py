"""Responds to a blow-up that has made no NaN or Inf."""

from __future__ import annotations

from ...diagnose.incident import Diagnosis
from ...fault import Cause, Fault
from ..model import WatchedModel
from ..program import Program
from . import rollback
from .blow_ups import BlowUp
from .support import obstacle_to_rollbacks


def respond_to(blow_up: BlowUp, program: Program, model: WatchedModel) -> None:
    """Ask for a rollback if the user wants one and it can be done. Otherwise warn, and change nothing."""
    is_wanted = model.options.on_fault == "rollback" and obstacle_to_rollbacks(model) is None
    if not is_wanted or not rollback.targets_of(program, [model], blow_up.good_tick):
        model.history.warn_of(blow_up)
        return
    fault = Fault(model.step, "training", layer=blow_up.layer, kind="blow-up", cause=Cause("divergence"))
    fault.device = model.history.journal.meta.environment["device"]
    blow_up.describe_in(fault)
    model.rollbacks.ask_for_one(Diagnosis(fault))

"""Turns advice to edit a line in an installed package into advice that the user can apply."""

from __future__ import annotations

from ..core.sites import installed_package_of
from ..fault import Fault
from ..messages import Sentence, id_of, say
from .cause.explanation import CauseKind

# The advice for these causes is about the op's line, and so is that of a trial that worked.
_FIXED_ON_THE_LINE = (CauseKind.BATCH, CauseKind.TOO_FEW, CauseKind.ROUNDING, CauseKind.FORMULA)
_NEEDS_NO_EDIT = (
    "advice.black_list",
    "advice.empty_mask",
    "advice.every_sample",
    "advice.large_batch",
    "advice.leads_outside",
    "advice.nothing_worked",
    "advice.outside_in_batch",
    "advice.samples",
)


def advice_outside_library(fault: Fault) -> str:
    """Return the fault's advice. If it asks for an edit in site-packages, say what to do in place of that."""
    advice = fault.advice
    package = installed_package_of(fault.file or "")
    if package is None or fault.op is None or not fault.stack or not isinstance(advice, Sentence):
        return advice
    if advice.id == "advice.either":  # its first half is about the data, and its second about the line
        return advice.fields["first"]
    is_edit = fault.cause.kind in _FIXED_ON_THE_LINE or any(trial.finite for trial in fault.trials)
    if not is_edit or id_of(advice) in _NEEDS_NO_EDIT:
        return advice
    return say("advice.in_library", advice=advice, package=package, function=fault.stack[-1].function)

"""Runs the culprit on its device, on the CPU and in float64, and says what the results mean."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall, Outcome, Target
from ..fault import Rerun
from ..messages import say
from ..replay.rerun import CannotRerun, dtypes_of, rerun, rerun_wide

_FAR = 0.05  # of the largest value: well beyond TF32 and 16-bit rounding


class Verdict(NamedTuple):
    name: str
    reruns: list[Rerun]
    reason: str | None = None


def is_far(found: Array | None, expected: Array | None) -> bool:
    """Whether two results differ by more than any rounding explains."""
    if found is None or expected is None or not found.is_float or found.data.shape != expected.data.shape:
        return False
    good = ~expected.bad()
    if (found.bad() & good).any():
        return True
    wide = np.result_type(found.data, np.float64)
    ours, theirs = found.data[good].astype(wide), expected.data[good].astype(wide)
    tolerance = max(_FAR, 32 * FLOAT_TYPES[found.dtype][0])
    with np.errstate(over="ignore"):
        return bool(np.abs(ours - theirs).max(initial=0) > tolerance * np.abs(theirs).max(initial=0) + 1e-3)


def _attempt(where: str, run: Callable[[], Outcome], target: Target) -> tuple[Rerun, Array | None]:
    try:
        result = target.of(run())
    except CannotRerun as error:
        return Rerun(where, "failed", str(error)), None
    if result is None:
        return Rerun(where, "failed", "it gave no such result"), None
    bad = target.bad_in(result)
    if not bad.any():
        return Rerun(where, "finite"), result
    return Rerun(where, "NaN" if np.isnan(result.data[bad]).any() else "Inf"), result


def judge(call: OpCall, target: Target, device: str) -> Verdict:
    cpu, cpu_result = _attempt("cpu", lambda: rerun(call, "cpu"), target)
    own = cpu
    if device != "cpu":
        own, result = _attempt(device, lambda: rerun(call, device), target)
        if own.outcome == cpu.outcome == "finite" and call.name not in traits.RANDOM and is_far(result, cpu_result):
            own.outcome = "differs"
    reruns = [cpu] if own is cpu else [own, cpu]
    wide = cpu
    if {dtype for dtype in dtypes_of(call) if dtype in FLOAT_TYPES} - {"float64", "complex128"}:
        wide, wide_result = _attempt("cpu float64", lambda: rerun_wide(call), target)
        if wide_result is not None and wide_result.dtype == "float32":
            wide.where = "cpu float32"
        reruns.append(wide)

    if call.attribute == "_run_custom_op" and wide.outcome == "failed":  # it is often written for one type alone
        wide = cpu
    deciding = own if cpu.outcome == "finite" else wide
    for run in (cpu, deciding):
        if run.outcome == "failed":
            return Verdict("unknown", reruns, say("unknown.no_rerun", where=run.where, error=run.detail))
    if cpu.outcome == "finite":
        return Verdict("transient" if own.outcome == "finite" else "device", reruns)
    return Verdict("precision" if wide.outcome == "finite" else "math", reruns)

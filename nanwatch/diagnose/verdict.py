"""Runs the culprit on its device, on the CPU and in float64, and says what the results mean."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall, RerunResult, Target
from ..core.paddle_errors import in_plain_words
from ..fault import Rerun
from ..messages import say
from ..replay.rerun import CannotRerun, dtypes_of, rerun, rerun_as_reference, rerun_wide

# Two results are far apart if they differ by this share of the largest value. It is well beyond the rounding of TF32
# and float16. For a type that is coarser still, the share is a number of its machine epsilons.
_RELATIVE_TOLERANCE = 0.05
_TOLERANCE_IN_EPSILONS = 32
_ABSOLUTE_TOLERANCE = 1e-3
_NARROW_TYPES = FLOAT_TYPES.keys() - {"float64", "complex128"}


class Verdict(NamedTuple):
    """What the reruns of an op show. If the name is "unknown", `reason` says why."""

    name: str
    reruns: list[Rerun]
    reason: str | None = None


def find_verdict(call: OpCall, target: Target, device: str) -> Verdict:
    """Run an op again, and say whether its mathematics, its precision or its device made the target non-finite."""
    if device == "cpu":
        on_cpu, cpu_result = _attempt("cpu", lambda: rerun(call, "cpu"), target)
    else:
        on_cpu, cpu_result = _attempt("cpu", lambda: rerun_as_reference(call), target)
    reruns = [on_cpu]

    on_device = on_cpu
    if device != "cpu":
        on_device, device_result = _attempt(device, lambda: rerun(call, device), target)
        are_finite = on_device.outcome == "finite" and on_cpu.outcome == "finite"
        if are_finite and call.name not in traits.RANDOM and is_far(device_result, cpu_result):
            on_device.outcome = "differs"
        reruns.insert(0, on_device)

    wide = on_cpu
    if _NARROW_TYPES.intersection(dtypes_of(call)):
        wide, wide_result = _attempt("cpu float64", lambda: rerun_wide(call), target)
        if wide_result is not None and wide_result.dtype == "float32":
            wide.where = "cpu float32"
        reruns.append(wide)
    if call.attribute == "_run_custom_op" and wide.outcome == "failed":  # it is often written for one type alone
        wide = on_cpu

    return _verdict_from(on_cpu, on_device, wide, reruns)


def _verdict_from(on_cpu: Rerun, on_device: Rerun, wide: Rerun, reruns: list[Rerun]) -> Verdict:
    """Decide by the rerun on the device if the CPU's is finite, and else by the one in a wider type."""
    if on_cpu.outcome == "failed":
        return _unknown(on_cpu, reruns)
    if on_cpu.outcome == "finite":
        if on_device.outcome == "failed":
            return _unknown(on_device, reruns)
        if on_device.outcome == "finite":
            return Verdict("transient", reruns)
        return Verdict("device", reruns)
    if wide.outcome == "failed":
        return _unknown(wide, reruns)
    if wide.outcome == "finite":
        return Verdict("precision", reruns)
    return Verdict("math", reruns)


def _unknown(failed: Rerun, reruns: list[Rerun]) -> Verdict:
    return Verdict("unknown", reruns, say("unknown.no_rerun", where=failed.where, error=in_plain_words(failed.detail)))


def _attempt(where: str, run: Callable[[], RerunResult], target: Target) -> tuple[Rerun, Array | None]:
    """Make one rerun, and return its record and its result."""
    try:
        result = target.of(run())
    except CannotRerun as error:
        return Rerun(where, "failed", str(error)), None
    if result is None:
        return Rerun(where, "failed", "it gave no such result"), None
    bad = target.bad_in(result)
    if not bad.any():
        return Rerun(where, "finite"), result
    if np.isnan(result.data[bad]).any():
        return Rerun(where, "NaN"), result
    return Rerun(where, "Inf"), result


def is_far(found: Array | None, expected: Array | None) -> bool:
    """Return whether two results differ by more than any rounding explains."""
    if found is None or expected is None:
        return False
    if not found.is_float or found.data.shape != expected.data.shape:
        return False
    finite = ~expected.bad()
    if (found.bad() & finite).any():
        return True

    wide_type = np.result_type(found.data, np.float64)
    found_numbers = found.data[finite].astype(wide_type)
    expected_numbers = expected.data[finite].astype(wide_type)
    epsilon, _ = FLOAT_TYPES[found.dtype]
    tolerance = max(_RELATIVE_TOLERANCE, _TOLERANCE_IN_EPSILONS * epsilon)
    with np.errstate(over="ignore"):
        difference = np.abs(found_numbers - expected_numbers).max(initial=0)
        peak = np.abs(expected_numbers).max(initial=0)
        return bool(difference > tolerance * peak + _ABSOLUTE_TOLERANCE)

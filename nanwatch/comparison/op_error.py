"""Measures the error that one op makes by itself. Both sides get the same inputs, and float64 counts as exact."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..core import traits
from ..core.arrays import Array
from ..core.calls import OpCall, RerunResult, Target
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from . import rounding
from .reference import FLOAT64
from .rounding import comparable, distance, magnitude

# These absolute errors are always allowed, because devices may flush subnormal numbers to zero.
_FLOAT16_UNDERFLOW = 6e-8
_UNDERFLOW = 1e-37

_MARGIN = 4  # an error may be this many times an estimate, and still be explained by it


class OpError(NamedTuple):
    """Describes the error in one result of an op."""

    relative: float = 0.0
    allowed: float = 0.0  # the relative error that rounding explains
    cause: str | None = None  # if the error is larger than that: "tf32" or "kernel"


class ErrorMeter:
    """Measures the errors in the results that `device` gave for one call.

    Creating it runs the op in float64, and may raise CannotRerun. The op runs more times only for a result whose error
    exceeds the simple bound.
    """

    def __init__(self, call: OpCall, device: str, against: str) -> None:
        self.exact = rerun_wide(call)
        self._call = call
        self._device = device
        self._against = against
        self._jittered_outcomes: dict[float, RerunResult | None] = {}  # by epsilon

    def measure(self, target: Target, actual: Array) -> OpError:
        """Return the error in `actual`, which is what the device gave for `target`."""
        exact = target.of(self.exact)
        if exact is None or not comparable(actual, exact) or not actual.is_float:
            return OpError()
        if actual.bad().any():  # Inf is correct for a result beyond the range of its type
            exact = exact.astype(actual.dtype)
        error = distance(actual, exact)
        size = magnitude(exact)

        epsilon = rounding.epsilon(self._call, actual)
        roundings = rounding.allowed_roundings(rounding.terms(self._call, target, actual), epsilon)
        allowed = roundings * epsilon * size + _underflow_of(actual.dtype)
        if error > allowed:
            from_inputs = roundings * self._sensitivity(target, exact, epsilon)
            from_intermediates = _MARGIN * epsilon * self._intermediate_size(target, actual)
            allowed += from_inputs + from_intermediates

        cause = None
        if error > allowed:
            cause = self._cause(target, actual, exact, error, allowed)
        relative_allowed = 0.0
        if size:
            relative_allowed = allowed / size
        return OpError(rounding.relative(error, size), relative_allowed, cause)

    def _sensitivity(self, target: Target, exact: Array, epsilon: float) -> float:
        """Return how much the exact result changes when the inputs change by one rounding, or 0 if that is unknown."""
        if epsilon not in self._jittered_outcomes:
            self._jittered_outcomes[epsilon] = self._run_jittered(epsilon)
        outcome = self._jittered_outcomes[epsilon]
        if outcome is None:
            return 0.0
        change = distance(target.of(outcome), exact)
        if not math.isfinite(change):
            return 0.0
        return change

    def _run_jittered(self, epsilon: float) -> RerunResult | None:
        try:
            return rerun_wide(rounding.jittered(self._call, epsilon))
        except CannotRerun:
            return None

    def _intermediate_size(self, target: Target, actual: Array) -> float:
        """Estimate the size of the numbers that an elementwise kernel rounds on its way. For another op, return 0.

        Many kernels compute `x - 1` or the like, so their error does not shrink with their result.
        """
        if target.backward:
            sizes = [magnitude(seed) for seed in self._call.seeds.values() if _is_elementwise(seed, actual)]
            return max(sizes, default=0.0)
        if self._call.inputs and _is_elementwise(self._call.inputs[0], actual):
            return 1.0
        return 0.0

    def _cause(self, target: Target, actual: Array, exact: Array, error: float, allowed: float) -> str | None:
        """Name the cause of an error that is larger than allowed. Return None if the reference is no better."""
        if self._reference_outcome is not None:
            reference = target.of(self._reference_outcome)
            if comparable(actual, reference) and distance(actual, reference) <= allowed:
                return None
            explained_by_reference = _MARGIN * distance(reference, exact)
            if error <= explained_by_reference and math.isfinite(explained_by_reference):
                return None

        may_use_tf32 = self._device.startswith("gpu") and self._call.name in traits.DENSE and actual.dtype == "float32"
        if may_use_tf32:
            epsilon = rounding.TF32_EPSILON
            tf32_error = epsilon * magnitude(exact) + self._sensitivity(target, exact, epsilon)
            if error <= _MARGIN * tf32_error:
                return "tf32"
        return "kernel"

    @functools.cached_property
    def _reference_outcome(self) -> RerunResult | None:
        """What the reference device gives on the same inputs, or None if the op cannot run on one."""
        if self._against == FLOAT64:
            return None
        try:
            return rerun(self._call, self._against)
        except CannotRerun:
            return None


def _underflow_of(dtype: str) -> float:
    if dtype == "float16":
        return _FLOAT16_UNDERFLOW
    return _UNDERFLOW


def _is_elementwise(operand: Array | None, result: Array) -> bool:
    """Return whether an operand is a float array with the shape of the result."""
    return operand is not None and operand.is_float and comparable(operand, result)

"""The error that one op makes by itself: same inputs on both sides, float64 as the truth."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

from ..core import traits
from ..core.arrays import Array
from ..core.calls import OpCall, Outcome, Target
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from . import rounding
from .rounding import distance, magnitude

_TINY = 1e-37  # devices may flush subnormal numbers to zero


class OpError(NamedTuple):
    error: float  # relative
    allowed: float
    cause: str | None


class ErrorMeter:
    """The costlier evidence is gathered only for an op that the plain bound does not clear."""

    def __init__(self, call: OpCall, device: str, against: str) -> None:
        self._call, self._device, self._against = call, device, against
        self.exact = rerun_wide(call)
        self._jittered = functools.lru_cache(maxsize=None)(
            lambda unit: _or_none(rerun_wide, rounding.jittered(call, unit))
        )
        self.on_reference = functools.lru_cache(maxsize=None)(lambda: _or_none(rerun, call, against))

    def made(self, target: Target, found: Array) -> OpError:
        exact = target.of(self.exact)
        if exact is None or not rounding.comparable(found, exact) or not found.is_float:
            return OpError(0.0, 0.0, None)
        if found.bad().any():  # a result beyond its type's range is rightly Inf
            exact = exact.astype(found.dtype)
        error, size = distance(found, exact), magnitude(exact)
        unit = rounding.epsilon(self._call, found)
        slack = rounding.slack(rounding.terms(self._call, found, target.index if target.backward else None), unit)
        allowed = slack * unit * size + (6e-8 if found.dtype == "float16" else _TINY)
        if error > allowed:
            # Many kernels form x - 1 or the like on the way, and so round at the size of their inputs.
            operands = self._call.seeds.values() if target.backward else self._call.inputs[:1]
            elementwise = [
                array for array in operands if array and rounding.comparable(array, found) and array.is_float
            ]
            floor = 4 * unit * max((magnitude(array) if target.backward else 1.0 for array in elementwise), default=0)
            allowed += slack * self._sensitivity(target, exact, unit) + floor
        cause = self._cause(target, found, exact, error, allowed) if error > allowed else None
        return OpError(error / (size or 1), allowed / size if size else 0.0, cause)

    def _sensitivity(self, target: Target, exact: Array, unit: float) -> float:
        outcome = self._jittered(unit)
        change = distance(target.of(outcome), exact) if outcome else 0.0
        return change if change < float("inf") else 0.0

    def _cause(self, target: Target, found: Array, exact: Array, error: float, allowed: float) -> str | None:
        reference = None if self._against == "float64" else self.on_reference()
        if reference is not None:
            theirs = target.of(reference)
            if (
                rounding.comparable(found, theirs)
                and distance(found, theirs) <= allowed
                or error <= 4 * distance(theirs, exact) < float("inf")
            ):
                return None  # the reference is no better, so this is not where the two part
        if self._device.startswith("gpu") and self._call.name in traits.DENSE and found.dtype == "float32":
            unit = rounding.TF32_EPSILON
            if error <= 4 * (unit * magnitude(exact) + self._sensitivity(target, exact, unit)):
                return "tf32"
        return "kernel"


def _or_none(run: Callable[..., Outcome], *args: object) -> Outcome | None:
    try:
        return run(*args)
    except CannotRerun:
        return None

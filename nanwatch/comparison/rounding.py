"""How much error an op may make by rounding alone."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall

TF32_EPSILON = 2.0**-10


def wide(array: Array) -> np.ndarray:
    return array.data.astype(np.result_type(array.data, np.float64), copy=False)


def comparable(one: Array | None, other: Array | None) -> bool:
    return one is not None and other is not None and one.data.shape == other.data.shape and one.data.size > 0


def distance(one: Array | None, other: Array | None) -> float:
    """The largest difference. The same non-finite value on both sides is none; on one side only, it is infinite."""
    if one is None or other is None or not comparable(one, other):
        return 0.0
    with np.errstate(all="ignore"):
        largest = float(np.abs(wide(one) - wide(other)).max())
        if math.isfinite(largest):
            return largest
        ours, theirs = wide(one), wide(other)
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return float(np.nan_to_num(np.where(same, 0, np.abs(ours - theirs)), nan=np.inf, posinf=np.inf).max())


def magnitude(array: Array | None) -> float:
    return 0.0 if array is None else float(np.abs(wide(array)[~array.bad()]).max(initial=0))


def epsilon(call: OpCall, result: Array) -> float:
    """That of the narrowest type that the op reads or writes."""
    dtypes = [result.dtype, call.compute_dtype, *(array.dtype for array in call.inputs if array)]
    return max((FLOAT_TYPES[dtype][0] for dtype in dtypes if dtype in FLOAT_TYPES), default=0.0)


def terms(call: OpCall, result: Array, own_input: int | None) -> float:
    """Roughly how many numbers are added up in one element of the result."""
    arrays = [array for index, array in enumerate(call.inputs) if array and array.is_float and index != own_input]
    sizes = sorted(
        array.data.size for array in [*arrays, *call.seeds.values()][: None if own_input is not None else len(arrays)]
    )
    if not sizes:
        return 1.0
    if call.name in traits.DENSE and len(sizes) > 1:
        return max(1.0, math.sqrt(sizes[-1] * sizes[-2] / max(result.data.size, 1)))
    if call.name in traits.NORMS | traits.SOFTMAXES:  # they sum over an axis, and keep their size
        return max(1.0, sizes[-1] / max(1, min((n for n in result.data.shape if n > 1), default=1)))
    return max(1.0, sizes[-1] / max(result.data.size, 1))


def slack(count: float, unit: float) -> float:
    """Errors of a long sum add up like a random walk. 16-bit kernels sum in float32, so theirs do not."""
    return 4.0 if unit >= TF32_EPSILON else 32 + 4 * math.sqrt(count)


def jittered(call: OpCall, unit: float) -> OpCall:
    """The call with every input moved by about one rounding. A result is only as exact as this leaves it."""
    random = np.random.RandomState(0)

    def moved(array: Array) -> Array:
        if not array.is_float:
            return array
        noise = random.uniform(-unit, unit, array.data.shape)
        with np.errstate(all="ignore"):  # the tiny offset breaks ties, which devices may settle differently
            data = np.asarray(wide(array) * (1 + noise) + np.abs(noise) * 1e-30)
        return Array(data, data.dtype.name)

    inputs = [array and moved(array) for array in call.inputs]
    return dataclasses.replace(call, inputs=inputs, seeds={index: moved(seed) for index, seed in call.seeds.items()})

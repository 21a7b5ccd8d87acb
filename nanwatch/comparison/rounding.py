"""Measures the difference between two arrays, and estimates how much of it rounding alone can explain."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall, Target

TF32_EPSILON = 2.0**-10

# The error that is allowed, in units of the machine epsilon.
_HALF_ROUNDINGS = 4.0
_BASE_ROUNDINGS = 32
_ROUNDINGS_PER_ROOT_OF_TERMS = 4

_TIE_BREAKER = 1e-30


def wide(array: Array) -> np.ndarray:
    """Return the data as float64, or as complex128."""
    dtype = np.result_type(array.data, np.float64)
    return array.data.astype(dtype, copy=False)


def comparable(one: Array | None, other: Array | None) -> bool:
    """Return whether both arrays exist, have the same shape, and are not empty."""
    if one is None or other is None:
        return False
    return one.data.shape == other.data.shape and one.data.size > 0


def distance(one: Array | None, other: Array | None) -> float:
    """Return the largest difference between two arrays, or 0 if they cannot be compared.

    The same non-finite value on both sides is no difference. On one side only, it is an infinite difference.
    """
    if one is None or other is None or not comparable(one, other):
        return 0.0
    with np.errstate(all="ignore"):
        first = wide(one)
        second = wide(other)
        differences = np.abs(first - second)
        largest = float(differences.max())
        if math.isfinite(largest):
            return largest
        is_same = (first == second) | (np.isnan(first) & np.isnan(second))
        differences = np.where(is_same, 0, differences)
        return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max())


def magnitude(array: Array | None) -> float:
    """Return the largest absolute value among the finite elements, or 0 if there are none."""
    if array is None:
        return 0.0
    finite = wide(array)[~array.bad()]
    return float(np.abs(finite).max(initial=0))


def relative(difference: float, size: float) -> float:
    """Return a difference as a fraction of a magnitude. Where the magnitude is 0, return the difference itself."""
    if size == 0:
        return difference
    return difference / size


def epsilon(call: OpCall, result: Array) -> float:
    """Return the machine epsilon of the narrowest float type that the op reads or writes."""
    input_dtypes = [array.dtype for array in call.inputs if array is not None]
    largest = 0.0
    for dtype in (result.dtype, call.compute_dtype, *input_dtypes):
        if dtype in FLOAT_TYPES:
            type_epsilon, _ = FLOAT_TYPES[dtype]
            largest = max(largest, type_epsilon)
    return largest


def terms(call: OpCall, target: Target, result: Array) -> float:
    """Estimate how many numbers are added up in one element of `result`, which is the op's `target`."""
    sizes = sorted(array.data.size for array in _operands(call, target))
    if not sizes:
        return 1.0
    result_size = max(result.data.size, 1)
    if call.name in traits.DENSE and len(sizes) > 1:  # for (m, k) times (k, n), this is k
        count = math.sqrt(sizes[-1] * sizes[-2] / result_size)
    elif call.name in traits.NORMS or call.name in traits.SOFTMAXES:  # they sum over an axis, and keep their size
        shortest_axis = min((length for length in result.data.shape if length > 1), default=1)
        count = sizes[-1] / shortest_axis
    else:
        count = sizes[-1] / result_size
    return max(1.0, count)


def _operands(call: OpCall, target: Target) -> list[Array]:
    """List the arrays that a result is computed from: for a gradient, the other float inputs and the seeds."""
    operands = []
    for index, array in enumerate(call.inputs):
        is_own_input = target.backward and index == target.index
        if array is not None and array.is_float and not is_own_input:
            operands.append(array)
    if target.backward:
        operands.extend(call.seeds.values())
    return operands


def allowed_roundings(term_count: float, epsilon: float) -> float:
    """Return how many times `epsilon` the relative error of a sum of `term_count` numbers may be.

    The errors of a long sum add up like a random walk. 16-bit kernels sum in float32, so their errors do not.
    """
    if epsilon >= TF32_EPSILON:
        return _HALF_ROUNDINGS
    return _BASE_ROUNDINGS + _ROUNDINGS_PER_ROOT_OF_TERMS * math.sqrt(term_count)


def jittered(call: OpCall, epsilon: float) -> OpCall:
    """Return the call with each input and seed moved by about one rounding.

    No kernel can be expected to be more exact than the change that this makes to the result.
    """
    random = np.random.RandomState(0)

    def moved(array: Array) -> Array:
        if not array.is_float:
            return array
        noise = random.uniform(-epsilon, epsilon, array.data.shape)
        with np.errstate(all="ignore"):  # the tiny offset breaks ties, which devices may settle differently
            data = np.asarray(wide(array) * (1 + noise) + np.abs(noise) * _TIE_BREAKER)
        return Array(data, data.dtype.name)

    inputs: list[Array | None] = []
    for array in call.inputs:
        if array is None:
            inputs.append(None)
        else:
            inputs.append(moved(array))
    seeds = {index: moved(seed) for index, seed in call.seeds.items()}
    return dataclasses.replace(call, inputs=inputs, seeds=seeds)

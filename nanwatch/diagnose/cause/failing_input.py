"""Finds which input the culprit failed at, at which elements, and in what way."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

from ...core.arrays import FLOAT_TYPES, Array
from ...core.calls import OpCall
from ...replay.graph import NAN, Value
from ..blame.propagation import BadResult
from ..experiments import Experiments, is_real, narrowed

_BEYOND_ANY_DATA = 1e15
SHRINKS = tuple(0.5 ** (power / 2) for power in range(40))  # from 1 down, each by the root of two


class FailureMode(enum.Enum):
    EDGE = "on the edge of the op's domain, or within rounding of it; or a masking infinity"
    OUTSIDE = "well outside the domain"
    HUGE = "so large that the op overflows"
    TINY = "so near to 0 that the op overflows"


class FailingInput(NamedTuple):
    value: Value  # an input of the op, or a gradient that entered it
    mask: np.ndarray
    mode: FailureMode
    elements: np.ndarray  # those of the mask
    way_out: int = 0  # from an edge: 1 if up, -1 if down, and 0 for neither or towards zero


def failing_input(experiments: Experiments, hop: BadResult, is_overflow: bool) -> FailingInput | None:
    """None if the op fails whatever values it is given."""
    op, call = hop.op, experiments.call(hop.op, hop.run)

    def is_cured(changes: dict[int, Array], seeds: dict[int, Array] | None = None) -> bool:
        inputs = [changes.get(index, array) for index, array in enumerate(call.inputs)]
        return not _fails(experiments, hop, dataclasses.replace(call, inputs=inputs, seeds=seeds or call.seeds))

    harmless = {
        index: experiments.harmless(experiments.array(value)) for index, value in enumerate(op.inputs) if is_real(value)
    }
    if op.name == "acosh":  # its domain begins at 1
        harmless = {index: Array(array.data + 1, array.dtype) for index, array in harmless.items()}
    if hop.source is not None and hop.source in op.inputs:
        indices = [op.inputs.index(hop.source)]
    else:
        indices = [index for index in harmless if is_cured({index: harmless[index]})]
        indices = indices or (list(harmless) if is_cured(harmless) else [])
    if not indices:
        if not (
            call.seeds
            and hop.run
            and is_cured(harmless, {key: experiments.harmless(seed) for key, seed in call.seeds.items()})
        ):
            return None
        seed = max(op.upstream(hop.run).values(), key=lambda each: each.peak)
        return FailingInput(seed, np.ones(seed.shape, bool), FailureMode.HUGE, experiments.array(seed).data.ravel())

    masks = _offending(experiments, hop)
    candidates = [(index, masks.get(op.inputs[index], np.ones(op.inputs[index].shape, bool))) for index in indices]
    index, mask = max(candidates, key=lambda pair: _oddness(experiments.at(op.inputs[pair[0]], pair[1])))
    value, array = op.inputs[index], experiments.array(op.inputs[index])
    elements = experiments.at(value, mask)
    sizes = np.abs(elements.astype("float64"))
    if np.isinf(elements).any():
        return FailingInput(value, mask & np.isinf(array.data), FailureMode.EDGE, elements)
    if sizes.max() > _BEYOND_ANY_DATA or (is_overflow and sizes.max() > 1):
        return FailingInput(value, mask, FailureMode.HUGE, elements)
    if is_overflow and sizes.min() > 0:
        return FailingInput(value, mask, FailureMode.TINY, elements)

    step = max(1e-5, 8 * FLOAT_TYPES[array.dtype][0]) * np.maximum(np.abs(array.data), 1) * mask
    for way_out, direction in ((1, 1), (-1, -1), (0, -np.sign(array.data)), (0, experiments.random.random(mask.shape))):
        if is_cured({index: Array(np.asarray(array.data + direction * step), "float64").astype(array.dtype)}):
            return FailingInput(value, mask, FailureMode.EDGE, elements, way_out)
    is_large = not hop.result.bad & NAN and sizes.max() > 1 and _nears_its_limit(experiments, hop, call, index, mask)
    return FailingInput(value, mask, FailureMode.HUGE if is_large else FailureMode.OUTSIDE, elements)


def _nears_its_limit(experiments: Experiments, hop: BadResult, call: OpCall, index: int, mask: np.ndarray) -> bool:
    """An op that overflows gives a huge result for a somewhat smaller input. One that has left its domain does not."""
    array = experiments.array(hop.op.inputs[index])
    for factor in SHRINKS[1:]:
        shrunk = Array(np.where(mask, array.data * factor, array.data), "float64").astype(array.dtype)
        result = hop.target.of(experiments.run(call.with_input(index, shrunk)))
        if result is not None and not hop.target.bad_in(result).any():
            return bool(np.abs(result.cleaned().data).max() > FLOAT_TYPES[result.dtype][1] ** 0.25)
    return True


def _fails(experiments: Experiments, hop: BadResult, call: OpCall) -> bool:
    return bool(hop.target.bad_in(hop.target.of(experiments.run(call))).any())


def _offending(experiments: Experiments, hop: BadResult) -> dict[Value, np.ndarray]:
    bad = hop.target.bad_in(experiments.array(hop.result))
    if hop.run is None:
        return experiments.supports(hop.result, bad, is_actual=False)
    return {value: narrowed(bad, value.shape) for value in hop.op.inputs}


def _oddness(elements: np.ndarray) -> float:
    """In orders of magnitude from 1. A zero counts only where all are, as in a divisor, and not among others."""
    sizes = np.abs(elements.astype("float64"))
    if not sizes.size:
        return 0.0
    return abs(float(np.log10(sizes.max()))) if sizes.any() else np.inf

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
from ..experiments import SHRINK_FACTORS, Experiments, before_broadcast, is_real, rounded_to

_BEYOND_ANY_DATA = 1e15

# A step off the edge of a domain is this many machine epsilons, and at least the smallest step.
_STEP_IN_EPSILONS = 8
_SMALLEST_STEP = 1e-5

# A result counts as huge from this power of its type's largest number on.
_HUGE_POWER = 0.25


class FailureMode(enum.Enum):
    """What is wrong with the elements at which an op failed."""

    EDGE = "on the edge of the op's domain, or within rounding of it; or a masking infinity"
    OUTSIDE = "well outside the domain"
    HUGE = "so large that the op overflows"
    TINY = "so near to 0 that the op overflows"


class FailingInput(NamedTuple):
    """The elements at which an op failed."""

    value: Value  # an input of the op, or a gradient that entered it
    mask: np.ndarray
    mode: FailureMode
    elements: np.ndarray

    @property
    def is_overflow(self) -> bool:
        return self.mode in (FailureMode.HUGE, FailureMode.TINY)

    @property
    def has_nan(self) -> bool:
        """Whether the op was already given NaN. Its inputs then explain nothing."""
        return bool(np.isnan(self.elements).any())

    @property
    def has_infinity(self) -> bool:
        return bool(np.isinf(self.elements).any())


def find_failing_input(experiments: Experiments, result: BadResult, is_overflow: bool) -> FailingInput | None:
    """Find the failing input by replacing inputs. Return None if the op fails whatever values it is given.

    `is_overflow` says that the op's result is finite in a wider type.
    """
    return _Search(experiments, result, is_overflow).find()


def still_fails(experiments: Experiments, result: BadResult, value: Value, wide: Array) -> bool:
    """Return whether the op fails at all the same elements in float64, with `wide` in place of the input `value`."""
    op = result.op
    call = experiments.call(op, result.run).with_input(op.inputs.index(value), wide)
    again = result.target.of(experiments.run(call, is_wide=True))
    was_bad = result.target.bad_in(experiments.array(result.value))
    if again is None or again.data.shape != was_bad.shape:
        return True
    return np.array_equal(again.bad() & was_bad, was_bad)


class _Search:
    """The experiments on one failed call."""

    def __init__(self, experiments: Experiments, result: BadResult, is_overflow: bool) -> None:
        self._experiments = experiments
        self._result = result
        self._op = result.op
        self._is_overflow = is_overflow
        self._call = experiments.call(result.op, result.run)

    def find(self) -> FailingInput | None:
        harmless = self._harmless_inputs()
        indices = self._responsible_inputs(harmless)
        if not indices:
            return self._failing_gradient(harmless)

        masks_by_value = self._elements_behind_result()
        masks = {}
        oddness = {}
        for index in indices:
            value = self._op.inputs[index]
            masks[index] = masks_by_value.get(value, np.ones(value.shape, bool))
            oddness[index] = _oddness(self._experiments.at(value, masks[index]))
        oddest = max(indices, key=lambda index: oddness[index])
        return self._classify(oddest, masks[oddest])

    def _harmless_inputs(self) -> dict[int, Array]:
        """Draw a harmless replacement for each floating-point input, by its index."""
        harmless = {}
        for index, value in enumerate(self._op.inputs):
            if not is_real(value):
                continue
            array = self._experiments.harmless(self._experiments.array(value))
            if self._op.name == "acosh":  # its domain begins at 1
                array = Array(array.data + 1, array.dtype)
            harmless[index] = array
        return harmless

    def _responsible_inputs(self, harmless: dict[int, Array]) -> list[int]:
        """List the inputs whose replacement makes the result finite: each by itself, or else all together."""
        source = self._result.source
        if source is not None and source in self._op.inputs:
            return [self._op.inputs.index(source)]
        indices = [index for index, array in harmless.items() if self._succeeds(self._call.with_input(index, array))]
        if not indices and self._succeeds(self._with_inputs(harmless)):
            return list(harmless)
        return indices

    def _failing_gradient(self, harmless: dict[int, Array]) -> FailingInput | None:
        """Blame the largest gradient that entered the op, if the op succeeds with harmless ones."""
        run = self._result.run
        if run is None or not self._call.seeds:
            return None
        seeds = {index: self._experiments.harmless(seed) for index, seed in self._call.seeds.items()}
        if not self._succeeds(dataclasses.replace(self._with_inputs(harmless), seeds=seeds)):
            return None
        largest = max(self._op.upstream(run).values(), key=lambda gradient: gradient.peak)
        elements = self._experiments.array(largest).data.ravel()
        return FailingInput(largest, np.ones(largest.shape, bool), FailureMode.HUGE, elements)

    def _elements_behind_result(self) -> dict[Value, np.ndarray]:
        """Mark, in each input, the elements that the non-finite ones were computed from."""
        result = self._result
        bad = result.target.bad_in(self._experiments.array(result.value))
        if result.run is None:
            return self._experiments.supports(result.value, bad, use_real_inputs=False)
        return {value: before_broadcast(bad, value.shape) for value in self._op.inputs}

    def _classify(self, index: int, mask: np.ndarray) -> FailingInput:
        """Find what is wrong with the masked elements of an input."""
        value = self._op.inputs[index]
        array = self._experiments.array(value)
        elements = self._experiments.at(value, mask)
        sizes = np.abs(elements.astype("float64"))
        if np.isinf(elements).any():
            return FailingInput(value, mask & np.isinf(array.data), FailureMode.EDGE, elements)

        if sizes.max() > _BEYOND_ANY_DATA or (self._is_overflow and sizes.max() > 1):
            mode = FailureMode.HUGE
        elif self._is_overflow and sizes.min() > 0:
            mode = FailureMode.TINY
        elif self._is_on_edge(index, array, mask):
            mode = FailureMode.EDGE
        elif not self._result.value.bad & NAN and sizes.max() > 1 and self._is_near_overflow(index, array, mask):
            mode = FailureMode.HUGE
        else:
            mode = FailureMode.OUTSIDE
            mask = self._offending_part(index, array, mask)
            elements = self._experiments.at(value, mask)
        return FailingInput(value, mask, mode, elements)

    def _offending_part(self, index: int, array: Array, mask: np.ndarray) -> np.ndarray:
        """Narrow the mask to the negative elements, or to those beyond 1, if the op succeeds without them."""
        for part in (mask & (array.data < 0), mask & (np.abs(array.data) > 1)):
            if not part.any() or np.array_equal(part, mask):
                continue
            replaced = np.where(part, self._experiments.harmless(array).data, array.data)
            if self._succeeds(self._call.with_input(index, rounded_to(replaced, array.dtype))):
                return part
        return mask

    def _is_on_edge(self, index: int, array: Array, mask: np.ndarray) -> bool:
        """Return whether a tiny step makes the result finite: up, down, towards zero, or by random amounts."""
        epsilon, _ = FLOAT_TYPES[array.dtype]
        step = max(_SMALLEST_STEP, _STEP_IN_EPSILONS * epsilon) * np.maximum(np.abs(array.data), 1) * mask
        for direction in (1, -1, -np.sign(array.data), self._experiments.random.random(mask.shape)):
            moved = rounded_to(array.data + direction * step, array.dtype)
            if self._succeeds(self._call.with_input(index, moved)):
                return True
        return False

    def _is_near_overflow(self, index: int, array: Array, mask: np.ndarray) -> bool:
        """Return whether a somewhat smaller input gives a huge result. An op that has left its domain gives none."""
        target = self._result.target
        for factor in SHRINK_FACTORS[1:]:
            shrunk = rounded_to(np.where(mask, array.data * factor, array.data), array.dtype)
            output = target.of(self._experiments.run(self._call.with_input(index, shrunk)))
            if output is not None and not target.bad_in(output).any():
                _, largest = FLOAT_TYPES[output.dtype]
                return bool(np.abs(output.cleaned().data).max() > largest**_HUGE_POWER)
        return True

    def _with_inputs(self, replacements: dict[int, Array]) -> OpCall:
        inputs = [replacements.get(index, array) for index, array in enumerate(self._call.inputs)]
        return dataclasses.replace(self._call, inputs=inputs)

    def _succeeds(self, call: OpCall) -> bool:
        """Run a variant of the call, and return whether the harmful elements are now finite."""
        target = self._result.target
        return not target.bad_in(target.of(self._experiments.run(call))).any()


def _oddness(elements: np.ndarray) -> float:
    """Measure how far the elements are from 1, in powers of ten. Zeros count only if all are zero, as in a divisor."""
    sizes = np.abs(elements.astype("float64"))
    if not sizes.size:
        return 0.0
    if not sizes.any():
        return np.inf
    return abs(float(np.log10(sizes.max())))

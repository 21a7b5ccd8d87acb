"""Runs the ops of a trace again on the CPU, on other inputs or in float64, within a time limit."""

from __future__ import annotations

import dataclasses
import time
from math import prod
from typing import Callable, Iterator

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall, RerunResult
from ..framework.ops import find_op
from ..replay.graph import NotKept, Op, Pass, Value
from ..replay.indices import Precedent, index_positions, is_integer
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from .ancestry import ancestor_ops

_SECONDS_FOR_AN_ELEMENT = 3e-8  # of an op's inputs: copies, conversions and a kernel on one core
_ELEMENTS_FOR_A_RERUN = 2000  # the fixed cost of running one op again, counted in elements
_JITTER_FLOOR = 0.1  # lets a jitter move zeros too

# Numbers in this range lie inside the domain of every common op.
_LOWEST_HARMLESS = 0.3
_HARMLESS_WIDTH = 0.4

# Factors for shrinking an input: from 1 down, each smaller by the square root of two.
SHRINK_FACTORS = tuple(0.5 ** (power / 2) for power in range(40))

# Given a value and its elements, returns the elements to use in their place.
InputChange = Callable[[Value, Array], Array]


class NoEvidence(Exception):
    """An experiment could not be made, or there is no time left for it."""


class Experiments:
    """Makes experiments on the values of one trace. Its methods raise nothing but NoEvidence."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._arrays: dict[Value, Array | None] = {}
        self.random = np.random.default_rng(0)

    def _check_time_for(self, elements: int) -> None:
        if time.monotonic() + elements * _SECONDS_FOR_AN_ELEMENT > self._deadline:
            raise NoEvidence

    def fetch(self, value: Value) -> Array | None:
        """Copy a value to the host, or compute it again if the trace has freed it. None is an undefined tensor."""
        if value not in self._arrays:
            self._check_time_for(prod(value.shape))
            try:
                self._arrays[value] = value.array()
            except NotKept:
                self._arrays[value] = self._compute_again(value)
        return self._arrays[value]

    def _compute_again(self, value: Value) -> Array | None:
        op = value.producer
        if op is None or not can_rerun(op):
            raise NoEvidence
        return self.run(self.call(op)).outputs[op.outputs.index(value)]

    def array(self, value: Value) -> Array:
        """Return all the elements of a value."""
        array = self.fetch(value)
        if array is None:
            raise NoEvidence
        return array

    def at(self, value: Value, mask: np.ndarray) -> np.ndarray:
        """Return the masked elements of a value."""
        data = self.array(value).data
        if data.shape != mask.shape:  # it is the shard of a distributed tensor
            raise NoEvidence
        return data[mask]

    def call(self, op: Op, run: Pass | None = None) -> OpCall:
        """Return the op with its real inputs, and with its gradients in the backward pass `run`."""
        return op.as_call(run, self.fetch)

    def run(self, call: OpCall, is_wide: bool = False) -> RerunResult:
        """Run a call on the CPU, in its own types or in the widest that the op has."""
        self._check_time_for(sum(array.data.size for array in call.inputs if array is not None))
        if call.owner != "python" and not _only_computes(call.owner, call.attribute):
            raise NoEvidence
        try:
            if is_wide:
                return rerun_wide(call)
            return rerun(call, "cpu")
        except CannotRerun:
            raise NoEvidence from None

    def harmless(self, array: Array) -> Array:
        """Draw numbers of the same shape and type that lie inside the domain of every common op."""
        data = _LOWEST_HARMLESS + _HARMLESS_WIDTH * self.random.random(array.data.shape, "float32")
        return Array(data, "float32").astype(array.dtype)

    def supports(self, value: Value, mask: np.ndarray, use_real_inputs: bool = True) -> dict[Value, np.ndarray]:
        """Find, in each floating-point input of the value's op, the elements that the masked ones depend on.

        An element counts if a gradient reaches it. An input with no such elements is left out.
        """
        op = value.producer
        assert op is not None
        inputs = op.inputs
        if op.name in traits.NORMS:
            inputs = inputs[:1]
        sources = [each for each in inputs if is_float(each)]
        if op.name in traits.ELEMENTWISE:
            return {source: before_broadcast(mask, source.shape) for source in sources}

        call = self.call(op)
        variants = [_with_float_inputs_changed(call, self.harmless)]
        if use_real_inputs:  # a maximum or a sort picks by the real values, so they come first
            variants.insert(0, _with_float_inputs_changed(call, Array.cleaned))
        weights = (0.5 + self.random.random(mask.shape, "float32")) * mask
        seed = Array(np.asarray(weights), "float32")

        reached: dict[Value, np.ndarray] = {}
        for variant in variants:
            if len(reached) == len(sources):
                break
            probe = variant.probing(op.outputs.index(value), seed)
            for source, gradient in zip(op.inputs, self.run(probe).gradients):
                if source in sources and gradient is not None and gradient.data.any() and not gradient.bad().any():
                    reached.setdefault(source, np.asarray(gradient.data != 0))
        return {source: reached[source] for source in sources if source in reached}

    def rows_after(self, op: Op, result: Value, rows: np.ndarray) -> np.ndarray | None:
        """Pass row numbers through an op that cuts or reorders its first input. Return None if it mixes rows."""
        source_shape = op.inputs[0].shape
        other_axes = [1] * (len(source_shape) - 1)
        column = rows.astype("float64").reshape(-1, *other_axes)
        shapes = [source_shape]
        if op.name in ("slice", "gather", "index_select"):
            # These check their bounds, so it is safe to try one column first. That saves copying a whole data set.
            shapes.insert(0, list(column.shape))

        for shape in shapes:
            self._check_time_for(prod(shape))
            try:
                moved = self._run_on(op, Array(np.broadcast_to(column, shape), "float64"), result)
            except NoEvidence:
                continue
            if moved.size and result.shape and list(moved.shape[:1]) == result.shape[:1]:
                by_row = moved.reshape(len(moved), -1)
                if not (by_row == by_row[:, :1]).all():
                    return None
                return by_row[:, 0].astype(int)
        return None

    def rows_taken(self, op: Op, result: Value) -> list[int]:
        """Return which rows of its first input an op that only picks elements has put into `result`."""
        shape = op.inputs[0].shape
        column = np.arange(shape[0], dtype=np.float64).reshape([-1] + [1] * (len(shape) - 1))
        row_numbers = Array(np.broadcast_to(column, shape).copy(), "float64")
        return np.unique(self._run_on(op, row_numbers, result)).astype(int).tolist()

    def _run_on(self, op: Op, first_input: Array, result: Value) -> np.ndarray:
        """Compute one result of an op in float64, with another first input. The real one is never copied."""

        def fetch(value: Value) -> Array | None:
            if value is op.inputs[0]:
                return first_input
            return self.fetch(value)

        outcome = self.run(op.as_call(None, fetch), is_wide=True)
        return data_of(outcome.outputs[op.outputs.index(result)])

    def in_float64(self, value: Value, ops: list[Op], change: InputChange | None = None) -> Array:
        """Compute what a value would be if these ops had run in float64. `change` alters what enters them."""
        run = _Float64Run(self, change)
        for op in sorted(ops, key=_time_of_result):
            run.compute(op)
        array = run.fetch(value)
        if array is None or list(array.data.shape) != value.shape:
            raise NoEvidence
        return array

    def jittered(self, result: Value, starts: set[Value], ops: list[Op], share: float) -> Array:
        """Compute a result in float64, with each number in `starts` up to `share` larger and each integer redrawn."""

        def jitter(value: Value, array: Array) -> Array:
            if value not in starts:
                return array
            data = array.data
            if not is_float(value):
                drawn = self.random.integers(int(data.min()), int(data.max()) + 1, data.shape)
                return Array(drawn.astype(data.dtype), array.dtype)
            noise = share * (np.abs(data) + _JITTER_FLOOR) * self.random.random(data.shape)
            return Array(np.asarray(data + noise), array.dtype)

        return self.in_float64(result, ops, jitter)


class _Float64Run:
    """Runs a part of a trace in float64, op by op."""

    def __init__(self, experiments: Experiments, change: InputChange | None) -> None:
        self._experiments = experiments
        self._change = change
        self._arrays: dict[Value, Array | None] = {}
        self._changed_integers: set[Value] = set()  # those that `change` has altered, and those computed from them

    def fetch(self, value: Value) -> Array | None:
        """Return a value that this run has computed, or else take it from the trace."""
        if value not in self._arrays:
            self._arrays[value] = self._take_from_trace(value)
        return self._arrays[value]

    def _take_from_trace(self, value: Value) -> Array | None:
        array = self._experiments.fetch(value)
        if array is None:
            return None
        if is_real(value):
            array = array.astype("float64")
        if self._change is None:
            return array
        changed = self._change(value, array)
        if changed is not array and is_integer(value):
            self._changed_integers.add(value)
        return changed

    def compute(self, op: Op) -> None:
        """Run one op. The ops that give its inputs must have run before."""
        if not op.inner and index_positions(op):
            self._check_indices(op)
        for value, array in self._results_of(op):
            self._arrays[value] = array
        if not self._changed_integers.isdisjoint([*op.inputs, *op.inner.values()]):
            self._changed_integers.update(value for value in op.outputs if is_integer(value))

    def _results_of(self, op: Op) -> Iterator[tuple[Value, Array | None]]:
        if op.inner:
            for outer, inner in op.inner.items():
                yield outer, self.fetch(inner)
        elif op.name in traits.DROPOUTS:
            yield op.outputs[0], self._same_dropout(op)
        else:
            outcome = self._experiments.run(op.as_call(None, self.fetch), is_wide=True)
            yield from zip(op.outputs, outcome.outputs)

    def _same_dropout(self, op: Op) -> Array:
        """Apply the mask that a dropout drew in the real step."""
        given = self._experiments.array(op.inputs[0]).data
        dropped = self._experiments.array(op.outputs[0]).data
        wide = data_of(self.fetch(op.inputs[0]))
        scale = np.divide(dropped, given, out=np.ones(given.shape), where=given != 0)
        return Array(wide * scale, "float64")

    def _check_indices(self, op: Op) -> None:
        """Refuse indices that may be out of bounds. Many kernels do not check them, and would crash the process."""
        shapes: list[list[int]] = []
        changed = {}
        for position, value in enumerate(op.inputs):
            array = self.fetch(value)
            if array is None:
                shapes.append([])
                continue
            shapes.append(list(array.data.shape))
            if value in self._changed_integers:
                changed[position] = array.data
        if not Precedent(op).covers(shapes, changed):
            raise NoEvidence


def _time_of_result(op: Op) -> int:
    """Return when an op ended. An op that runs other ops begins before them, and ends after them."""
    if op.outputs:
        return op.outputs[0].time
    return op.time


def _with_float_inputs_changed(call: OpCall, change: Callable[[Array], Array]) -> OpCall:
    inputs = list(call.inputs)
    for index, array in enumerate(call.inputs):
        if array is not None and array.is_float:
            inputs[index] = change(array)
    return dataclasses.replace(call, inputs=inputs)


def data_of(array: Array | None) -> np.ndarray:
    """Return the elements of an array. An undefined tensor has none."""
    if array is None:
        return Array.empty().data
    return array.data


def rounded_to(data: np.ndarray, dtype: str) -> Array:
    """Make an array of one of Paddle's types from the result of a computation in NumPy."""
    return Array(np.asarray(data), "float64").astype(dtype)


def is_float(value: Value) -> bool:
    """Return whether the value's type is a real or a complex floating-point type."""
    return value.dtype in FLOAT_TYPES


def is_real(value: Value) -> bool:
    """Return whether the value's type is a floating-point type that is not complex."""
    return value.dtype in ("float16", "bfloat16", "float32", "float64")


def can_rerun(op: Op) -> bool:
    """Return whether the op gives the same result again, alone and on the CPU."""
    is_random = op.name in traits.RANDOM and op.name != "rnn"
    if is_random or op.sent is not None or op.name in traits.UNINITIALISED:
        return False
    return _only_computes(op.spec.owner, op.spec.attribute)


def _only_computes(owner: str, attribute: str) -> bool:
    """Return whether an op is safe to run. One that works on hooks or raw memory could crash the user's process."""
    return attribute == "_run_custom_op" or find_op(owner, attribute) is not None


def ops_behind(value: Value, max_elements: float) -> list[Op]:
    """List the nearest ops behind a value that can run in float64, up to so many elements of input in all."""
    chosen = []
    wanted = {value}
    elements_left = max_elements
    for op in ancestor_ops([value]):
        if not op.inputs or wanted.isdisjoint(op.outputs) or not _can_run_in_float64(op):
            continue
        size = sum(prod(each.shape) for each in op.inputs) + _ELEMENTS_FOR_A_RERUN
        if size <= elements_left:
            elements_left -= size
            chosen.append(op)
            wanted.update(op.inputs)
            wanted.update(op.inner.values())
    return chosen


def _can_run_in_float64(op: Op) -> bool:
    only_wraps_other_ops = bool(op.inner) and op.own_pass is None
    return can_rerun(op) or op.name in traits.DROPOUTS or only_wraps_other_ops


def before_broadcast(mask: np.ndarray, shape: list[int]) -> np.ndarray:
    """Mark the elements of an operand that the masked ones were computed from.

    If the operand's shape does not broadcast to the mask's, mark them all.
    """
    added_axes = mask.ndim - len(shape)
    if added_axes < 0:
        return np.ones(shape, bool)
    broadcast_axes = list(range(added_axes))
    for axis, size in enumerate(shape, start=added_axes):
        if size == 1:
            broadcast_axes.append(axis)
        elif size != mask.shape[axis]:
            return np.ones(shape, bool)
    return np.asarray(mask.any(axis=tuple(broadcast_axes), keepdims=True)).reshape(shape)

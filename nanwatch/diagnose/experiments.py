"""Experiments on a trace: runs its ops again on the CPU, on other inputs or in float64, within a time limit."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from math import prod
from typing import Callable, Iterator

import numpy as np

from ..core import traits
from ..core.arrays import FLOAT_TYPES, Array
from ..core.calls import OpCall, Outcome
from ..framework.ops import find_op
from ..replay.graph import NotKept, Op, Pass, Value
from ..replay.indices import Precedent, index_positions, is_integer
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from .blame.cpu_comparison import ancestor_ops

_SECONDS_FOR_AN_ELEMENT = 3e-8  # of an op's inputs: copies, conversions and a kernel on one core
Change = Callable[[Value, Array], Array]


class NoEvidence(Exception):
    """An experiment could not be made, or there is no time left for it."""


class Experiments:
    """Nothing here raises anything but NoEvidence."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._arrays: dict[Value, Array | None] = {}
        self.random = np.random.default_rng(0)

    def _spend(self, elements: int) -> None:
        if time.monotonic() + elements * _SECONDS_FOR_AN_ELEMENT > self._deadline:
            raise NoEvidence

    def _fetch(self, value: Value) -> Array | None:
        if value not in self._arrays:
            self._spend(prod(value.shape))
            try:
                self._arrays[value] = value.array()
            except NotKept:
                op = value.producer
                if op is None or not can_rerun(op):
                    raise NoEvidence from None
                self._arrays[value] = self.run(self.call(op)).outputs[op.outputs.index(value)]
        return self._arrays[value]

    def array(self, value: Value) -> Array:
        """One that the trace let go of is computed again."""
        array = self._fetch(value)
        if array is None:
            raise NoEvidence
        return array

    def at(self, value: Value, mask: np.ndarray) -> np.ndarray:
        data = self.array(value).data
        if data.shape != mask.shape:  # the shard of a distributed tensor
            raise NoEvidence
        return data[mask]

    def call(self, op: Op, run: Pass | None = None) -> OpCall:
        return op.as_call(run, self._fetch)

    def run(self, call: OpCall, is_wide: bool = False) -> Outcome:
        self._spend(sum(array.data.size for array in call.inputs if array is not None))
        if call.owner != "python" and not _only_computes(call.owner, call.attribute):
            raise NoEvidence
        try:
            return rerun_wide(call) if is_wide else rerun(call, "cpu")
        except CannotRerun:
            raise NoEvidence from None

    def harmless(self, array: Array) -> Array:
        """Values of the same shape that lie inside the domain of every common op."""
        return Array(0.3 + 0.4 * self.random.random(array.data.shape, "float32"), "float32").astype(array.dtype)

    def supports(self, value: Value, mask: np.ndarray, is_actual: bool = True) -> dict[Value, np.ndarray]:
        """For each floating-point input of its op, the elements on which the masked ones depend, if any do."""
        op = value.producer
        assert op is not None
        sources = [each for each in op.inputs[: 1 if op.name in traits.NORMS else None] if is_float(each)]
        if op.name in traits.ELEMENTWISE:
            return {source: narrowed(mask, source.shape) for source in sources}
        call = self.call(op)
        points = [[self.harmless(array) if array and array.is_float else array for array in call.inputs]]
        if is_actual:  # a maximum or a sort picks by the real values
            points.insert(0, [array and array.cleaned() for array in call.inputs])
        seed = Array(np.asarray((0.5 + self.random.random(mask.shape, "float32")) * mask), "float32")
        found: dict[Value, np.ndarray] = {}
        for inputs in points:
            if len(found) == len(sources):
                break
            probe = dataclasses.replace(call, inputs=inputs).probing(op.outputs.index(value), seed)
            for source, gradient in zip(op.inputs, self.run(probe).gradients):
                if source in sources and gradient is not None and gradient.data.any() and not gradient.bad().any():
                    found.setdefault(source, np.asarray(gradient.data != 0))
        return {source: found[source] for source in sources if source in found}

    def rows_after(self, op: Op, result: Value, rows: np.ndarray) -> np.ndarray | None:
        """Which of `rows` each row of the result of an op that cuts or reorders is. None if it mixes them."""
        source = op.inputs[0]
        column = rows.astype("float64").reshape(-1, *[1] * (len(source.shape) - 1))
        checks_bounds = op.name in ("slice", "gather", "index_select")
        for shape in (column.shape, source.shape)[not checks_bounds :]:  # the first spares a copy of a whole data set
            self._spend(prod(shape))
            numbered = Array(np.broadcast_to(column, shape), "float64")
            with contextlib.suppress(NoEvidence):
                call = op.as_call(None, lambda value, given=numbered: given if value is source else self._fetch(value))  # type: ignore[misc]
                moved = (self.run(call, is_wide=True).outputs[op.outputs.index(result)] or Array.empty()).data
                if moved.size and list(moved.shape[:1]) == result.shape[:1] != []:
                    moved = moved.reshape(len(moved), -1)
                    return moved[:, 0].astype(int) if (moved == moved[:, :1]).all() else None
        return None

    def shadow(self, values: list[Value], ops: list[Op], change: Change | None = None) -> list[Array]:
        """The values, had these ops run in float64. `change` alters each value that enters them from outside."""
        known: dict[Value, Array | None] = {}
        made_up: set[Value] = set()  # the integers that `change` has altered, and those computed from them

        def fetch(value: Value) -> Array | None:
            if value not in known:
                array = self._fetch(value)
                array = array.astype("float64") if array is not None and is_real(value) else array
                known[value] = change(value, array) if change and array is not None else array
                if known[value] is not array and is_integer(value):
                    made_up.add(value)
            return known[value]

        for op in sorted(ops, key=lambda op: op.outputs[0].time if op.outputs else op.time):
            if not op.inner and index_positions(op):
                _check_indices(op, list(map(fetch, op.inputs)), made_up)
            known.update(self._wide_results(op, fetch))
            if not made_up.isdisjoint([*op.inputs, *op.inner.values()]):
                made_up.update(filter(is_integer, op.outputs))
        arrays = [array for array in map(fetch, values) if array is not None]
        if [list(array.data.shape) for array in arrays] != [value.shape for value in values]:
            raise NoEvidence
        return arrays

    def jittered(self, result: Value, starts: set[Value], ops: list[Op], share: float) -> Array:
        """Its shadow, had each number in `starts` been up to that share larger, and each integer been drawn anew."""

        def jitter(value: Value, array: Array) -> Array:
            data = array.data
            if value not in starts:
                return array
            if not is_float(value):
                drawn = self.random.integers(int(data.min()), int(data.max()) + 1, data.shape)
                return Array(drawn.astype(data.dtype), array.dtype)
            return Array(np.asarray(data + share * (np.abs(data) + 0.1) * self.random.random(data.shape)), array.dtype)

        return self.shadow([result], ops, jitter)[0]

    def _wide_results(self, op: Op, fetch: Callable[[Value], Array | None]) -> Iterator[tuple[Value, Array | None]]:
        if op.inner:
            yield from ((outer, fetch(inner)) for outer, inner in op.inner.items())
        elif op.name in traits.DROPOUTS:  # with the mask that it drew
            given, dropped = self.array(op.inputs[0]).data, self.array(op.outputs[0]).data
            changed = fetch(op.inputs[0]) or Array.empty()
            scale = np.divide(dropped, given, out=np.ones(given.shape), where=given != 0)
            yield op.outputs[0], Array(changed.data * scale, "float64")
        else:
            yield from zip(op.outputs, self.run(op.as_call(None, fetch), is_wide=True).outputs)


def _check_indices(op: Op, given: list[Array | None], made_up: set[Value]) -> None:
    shapes = [[] if array is None else list(array.data.shape) for array in given]
    integers = {
        position: array.data for position, array in enumerate(given) if array and op.inputs[position] in made_up
    }
    if not Precedent(op).covers(shapes, integers):
        raise NoEvidence


def is_float(value: Value) -> bool:
    """Real or complex."""
    return value.dtype in FLOAT_TYPES


def is_real(value: Value) -> bool:
    return value.dtype in ("float16", "bfloat16", "float32", "float64")


def can_rerun(op: Op) -> bool:
    """Whether it gives the same again, alone and on the CPU."""
    is_drawn = op.name in traits.RANDOM and op.name != "rnn"
    is_safe = _only_computes(op.spec.owner, op.spec.attribute)
    return is_safe and op.sent is None and not is_drawn and op.name not in traits.UNINITIALISED


def _only_computes(owner: str, attribute: str) -> bool:
    """An experiment runs in the user's process. An op that works on hooks or raw memory could crash it."""
    return attribute == "_run_custom_op" or find_op(owner, attribute) is not None


def ops_behind(values: list[Value], elements: float) -> list[Op]:
    """The nearest ops that the values descend from and that a shadow can run, up to so many elements of input."""
    chosen: list[Op] = []
    wanted = set(values)
    for op in ancestor_ops(values):
        is_usable = can_rerun(op) or op.name in traits.DROPOUTS or (op.inner and op.own_pass is None)
        size = sum(prod(value.shape) for value in op.inputs) + 2000  # a rerun's own cost, in elements
        if is_usable and op.inputs and size <= elements and not wanted.isdisjoint(op.outputs):
            elements -= size
            chosen.append(op)
            wanted.update([*op.inputs, *op.inner.values()])
    return chosen


def narrowed(mask: np.ndarray, shape: list[int]) -> np.ndarray:
    """The elements of a broadcast operand that the masked ones were computed from; all, if it was not broadcast."""
    extra = mask.ndim - len(shape)
    if extra < 0 or any(size not in (1, whole) for size, whole in zip(shape, mask.shape[extra:])):
        return np.ones(shape, bool)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    return np.asarray(mask.any(axis=axes, keepdims=True)).reshape(shape)

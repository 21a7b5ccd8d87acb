"""Follows the elements at which an op failed back through the trace, to the op or the input that made them."""

from __future__ import annotations

import numpy as np

from ...core import traits
from ...replay.graph import Op, Value
from ..experiments import NoEvidence, can_rerun, is_float, rounded_to
from ..step_inputs import InputKind
from .evidence import EdgeEvidence, OpEvidence, OutsideEvidence, WalkEnd
from .failing_input import FailingInput

# To see whether an op is flat, each element is moved by up to this share. The floor lets zeros move too.
_NOISE = 0.02
_NOISE_FLOOR = 1e-3
_FLAT_SHARE = 0.5  # of the elements, which must stay as they were


def is_round(elements: np.ndarray) -> bool:
    """Return whether all the elements are numbers that ops round or saturate to."""
    return bool(elements.size) and bool(np.isin(np.abs(elements), (0, 1, np.inf)).all())


class ElementWalk:
    """One walk back from a failing input. It names no cause: it returns where it stopped, as evidence."""

    def __init__(self, start: OpEvidence, failing: FailingInput) -> None:
        self._start = start
        self._failing = failing
        self._experiments = start.experiments
        self._step_inputs = start.step_inputs
        self._value = failing.value
        self._mask = failing.mask
        self._path: list[Op] = []
        self._selectors: list[Value] = []

    def from_outside(self) -> OutsideEvidence:
        """Follow elements that are well outside a domain through sums and products, to the term that put them there."""
        followed_ops = traits.MOVERS | traits.PICKERS | traits.SUMS_AND_PRODUCTS
        turned_by = None
        while self._value.producer is not None and not self._step_inputs.starts_the_batch(self._value):
            op = self._value.producer
            if op.name not in followed_ops or not can_rerun(op):
                break
            supports = self._experiments.supports(self._value, self._mask)
            terms = self._varying(supports)
            if len(terms) > 1 and op.name != "subtract" and (self._elements() < 0).all():
                terms = [term for term in terms if self._experiments.at(term, supports[term]).min() < 0]
            if len(terms) != 1:
                break
            was_negative = self._elements().min() < 0
            self._move_to(terms[0], supports[terms[0]])
            if was_negative and self._elements().min() >= 0:
                turned_by = op
        return OutsideEvidence(
            incident=self._start.incident,
            experiments=self._experiments,
            step_inputs=self._step_inputs,
            culprit=self._start.result,
            failing=self._failing,
            value=self._value,
            mask=self._mask,
            path=tuple(self._path),
            turned_by=turned_by,
        )

    def from_edge(self) -> EdgeEvidence:
        """Follow elements that are exactly 0, or 1, or equal to each other, to where they became so."""
        while True:
            op = self._value.producer
            if op is None or self._step_inputs.starts_the_batch(self._value):
                return self._stop(WalkEnd.START)
            if self._value in op.inner and op.own_pass is None:
                self._value = op.inner[self._value]
                continue
            evidence = self._step_through(op)
            if evidence is not None:
                return evidence

    def _step_through(self, op: Op) -> EdgeEvidence | None:
        """Move on to an input of the op and return None, or else stop at the op."""
        if op.name in traits.DROPOUTS and not self._experiments.at(op.inputs[0], self._mask).any():
            self._move_to(op.inputs[0], self._mask)  # they were zeros before the dropout
            return None
        if op.name in traits.RANDOM - traits.INCIDENTALLY_RANDOM:
            return self._stop(WalkEnd.RANDOM)
        if not can_rerun(op):
            raise NoEvidence
        if any(0 in value.shape for value in op.inputs):
            return self._stop(WalkEnd.EMPTY)

        supports = self._experiments.supports(self._value, self._mask)
        if not supports:
            return self._stop_at_constant(op)
        for source, support in supports.items():
            if np.isnan(self._experiments.at(source, support)).any():
                return self._stop(WalkEnd.HIDDEN_NAN, source, support)

        carriers = [source for source, support in supports.items() if self._already_has_them(source, support)]
        if carriers:
            source = min(carriers, key=self._unlikeliness)
            self._move_to(source, supports[source])
            return None
        return self._step_through_computation(op, supports)

    def _step_through_computation(self, op: Op, supports: dict[Value, np.ndarray]) -> EdgeEvidence | None:
        """Take a step where the op has computed the elements from other numbers."""
        varying = self._varying(supports)
        if not varying:
            varying = list(supports)
        if op.name == "multiply" and self._narrow_to_one_factor(varying):
            return None

        round_sources = []
        if len(varying) > 1:
            round_sources = [each for each in varying if is_round(self._experiments.at(each, supports[each]))]
            if len(round_sources) < len(varying) and op.name not in traits.MOVERS:
                return self._stop(WalkEnd.CANCELLED)

        if round_sources:
            source = min(round_sources, key=self._unlikeliness)
        else:
            source = min(varying, key=self._unlikeliness)
            if op.name not in traits.MOVERS | traits.PICKERS and self._is_flat(op, source, supports[source]):
                return self._stop(WalkEnd.FLAT, source, supports[source])
        self._move_to(source, supports[source])
        return None

    def _stop_at_constant(self, op: Op) -> EdgeEvidence:
        """Stop where no gradient reaches an input. That shows a constant only for an op that is known to write one."""
        writers = traits.MOVERS | traits.SELECTORS | traits.INDEXERS | {"zeros_like", "ones_like"}
        has_varying_input = any(is_float(value) and not self._step_inputs.is_constant(value) for value in op.inputs)
        if op.name not in writers and has_varying_input:
            raise NoEvidence
        for value in op.inputs:
            if op.name in traits.SELECTORS or not is_float(value):
                self._selectors.append(value)
        return self._stop(WalkEnd.CONSTANT)

    def _stop(self, stop: WalkEnd, source: Value | None = None, source_mask: np.ndarray | None = None) -> EdgeEvidence:
        return EdgeEvidence(
            incident=self._start.incident,
            experiments=self._experiments,
            step_inputs=self._step_inputs,
            culprit=self._start.result,
            failing=self._failing,
            value=self._value,
            mask=self._mask,
            path=tuple(self._path),
            stop=stop,
            selectors=tuple(self._selectors),
            source=source,
            source_mask=source_mask,
        )

    def _move_to(self, source: Value, support: np.ndarray) -> None:
        """Go back through the current value's op, and note which of its other inputs picked the elements."""
        op = self._value.producer
        assert op is not None
        self._path.insert(0, op)
        picks_by_size = op.name in ("maximum", "minimum")
        for value in op.inputs:
            if value is not source and (picks_by_size or not is_float(value)):
                self._selectors.append(value)
        self._value = source
        self._mask = support

    def _elements(self) -> np.ndarray:
        return self._experiments.at(self._value, self._mask)

    def _varying(self, supports: dict[Value, np.ndarray]) -> list[Value]:
        return [source for source in supports if not self._step_inputs.is_constant(source)]

    def _narrow_to_one_factor(self, factors: list[Value]) -> bool:
        """Keep only the zeros of a product that come from one factor, the one with the most. Say if that is fewer."""
        parts = [self._mask & (self._experiments.array(factor).data == 0) for factor in factors]
        part = max(parts, key=np.count_nonzero)
        is_narrower = bool(part.any() and (part != self._mask).any())
        if is_narrower:
            self._mask = part
        return is_narrower

    def _already_has_them(self, source: Value, support: np.ndarray) -> bool:
        """Return whether an input's elements are already the zeros or the infinities that the result has."""
        given = self._experiments.at(source, support)
        elements = self._elements()
        if np.isinf(elements).any():
            return bool(np.isinf(given).any())
        return not elements.any() and not given.any()

    def _unlikeliness(self, source: Value) -> tuple[bool, bool]:
        """Rank the batch first and constants last. When a zero bias is added to a zero row, the row is what matters."""
        is_from_batch = self._step_inputs.depends_on(source, InputKind.BATCH)
        return not is_from_batch, self._step_inputs.is_constant(source)

    def _is_flat(self, op: Op, source: Value, support: np.ndarray) -> bool:
        """Return whether most of the elements stay the same when the op's input is changed a little."""
        experiments = self._experiments
        array = experiments.array(source)
        reach = _NOISE * (np.abs(array.data) + _NOISE_FLOOR)
        noise = reach * experiments.random.uniform(-1, 1, support.shape) * support
        call = experiments.call(op).with_input(op.inputs.index(source), rounded_to(array.data + noise, array.dtype))
        output = experiments.run(call).outputs[op.outputs.index(self._value)]
        if output is None:
            return False
        is_unchanged = output.data[self._mask] == self._elements()
        return bool(is_unchanged.mean() >= _FLAT_SHARE)

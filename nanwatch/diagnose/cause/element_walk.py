"""Follows the failing elements back through a trace, until an op, the batch or a weight explains them."""

from __future__ import annotations

from math import prod

import numpy as np

from ...core import traits
from ...core.arrays import Array
from ...replay.graph import Op, Value
from ..blame.cpu_comparison import ancestor_ops
from ..blame.propagation import BadResult
from ..experiments import Experiments, NoEvidence, can_rerun, is_float, is_real, ops_behind
from ..incident import Incident
from ..step_inputs import InputKind, StepInputs
from ..swallowed import hidden_by
from .explanation import CauseKind, Explanation, explain
from .failing_input import FailingInput
from .rounding import is_round, is_saturated, saturated, still_fails

_WHOLE_STEP = 200e6  # elements; the time limit ends a larger experiment sooner
_MAX_INPUTS_TRIED, _NEARBY_OPS = 6, 12
_SLIGHTLY = 0.01  # of each element


def too_few_in(ops: list[Op]) -> Explanation | None:
    """A reduction among these that had no more than one element for each of its results."""
    for op in ops:
        if op.name in traits.REDUCTIONS and op.inputs and prod(op.inputs[0].shape) <= prod(op.outputs[0].shape):
            return explain(CauseKind.TOO_FEW, "one_element" if prod(op.inputs[0].shape) else "no_elements", op)
    return next(
        (explain(CauseKind.TOO_FEW, "no_elements", op) for op in ops if any(0 in each.shape for each in op.inputs)),
        None,
    )


class ElementWalk:
    """One walk. `value` and `mask` are where it has got to."""

    def __init__(
        self, experiments: Experiments, roles: StepInputs, incident: Incident, hop: BadResult, failing: FailingInput
    ) -> None:
        self._experiments, self._roles, self._incident = experiments, roles, incident
        self._hop, self._culprit, self._failing = hop, hop.op, failing
        self.value, self.mask = failing.value, failing.mask
        self._path: list[Op] = []
        self._choosers: list[Value] = []  # the conditions and indices that picked the elements on the way

    def _elements(self) -> np.ndarray:
        return self._experiments.at(self.value, self.mask)

    def _result(self) -> float:
        """One of the elements, for a sentence."""
        return float(self._elements()[0].real)

    def _go_to(self, source: Value, support: np.ndarray) -> None:
        op = self.value.producer
        assert op is not None
        self._path.insert(0, op)
        is_choice = op.name in ("maximum", "minimum")
        self._choosers += [each for each in op.inputs if each is not source and (is_choice or not is_float(each))]
        self.value, self.mask = source, support

    def from_edge(self) -> Explanation | None:
        """The elements are exactly 0, or 1, or equal to each other."""
        finding = None
        while finding is None:
            op = self.value.producer
            if op is None or self._roles.starts_the_batch(self.value):
                finding = self._at_start()
            elif self.value in op.inner and op.own_pass is None:
                self.value = op.inner[self.value]
            else:
                finding = self._step_from_edge(op)
        finding.path = finding.path or self._path
        return self._empty_count() or finding

    def _step_from_edge(self, op: Op) -> Explanation | None:
        experiments = self._experiments
        if op.name in traits.DROPOUTS and not experiments.at(op.inputs[0], self.mask).any():
            self._go_to(op.inputs[0], self.mask)
            return None
        if op.name in traits.RANDOM - traits.DRAWS_ON_THE_SIDE:
            return explain(CauseKind.FORMULA, "drawn", op)
        if not can_rerun(op):
            raise NoEvidence
        if any(0 in value.shape for value in op.inputs):
            return too_few_in([op])
        supports = experiments.supports(self.value, self.mask)
        if not supports:
            return self._independent_of_inputs(op)
        for source, support in supports.items():
            if np.isnan(experiments.at(source, support)).any():
                return hidden_by(op, source, self._result(), self._roles, experiments)
        carriers = [source for source, support in supports.items() if self._carries(experiments.at(source, support))]
        varying = [source for source in supports if self._roles[source] is not InputKind.CONSTANT] or list(supports)
        if not carriers and op.name == "multiply" and self._narrow_to_one_factor(varying):
            return None
        if not carriers and len(varying) > 1:
            carriers = [source for source in varying if is_round(experiments.at(source, supports[source]))]
            if len(carriers) < len(varying) and op.name not in traits.MOVERS:
                return self._coincidence(op)
        source = min(carriers or varying, key=self._unlikeliness)
        if (
            not carriers
            and op.name not in traits.MOVERS | traits.PICKERS
            and self._is_flat(op, source, supports[source])
        ):
            return self._in_flat_part(op, source, supports[source])
        self._go_to(source, supports[source])
        return None

    def _independent_of_inputs(self, op: Op) -> Explanation:
        """No gradient reaches them. That shows a constant only for an op that is known to write one."""
        may_write = op.name in traits.MOVERS | traits.SELECTORS | traits.INDEXERS | {"zeros_like", "ones_like"}
        if not may_write and any(
            is_float(value) and self._roles[value] is not InputKind.CONSTANT for value in op.inputs
        ):
            raise NoEvidence
        self._choosers += [value for value in op.inputs if not is_float(value) or op.name in traits.SELECTORS]
        return self._at_constant(op)

    def _narrow_to_one_factor(self, factors: list[Value]) -> bool:
        """Some of a product's zeros may come from one factor, and some from the other. Keep to the larger part."""
        parts = [self.mask & (self._experiments.array(factor).data == 0) for factor in factors]
        part = max(parts, key=np.count_nonzero)
        is_narrower = bool(part.any() and (part != self.mask).any())
        if is_narrower:
            self.mask = part
        return is_narrower

    def _carries(self, given: np.ndarray) -> bool:
        """Whether an input's elements are already the zeros or the infinities that the result has."""
        elements = self._elements()
        return bool(np.isinf(given).any()) if np.isinf(elements).any() else not (elements.any() or given.any())

    def _unlikeliness(self, source: Value) -> tuple[bool, bool]:
        """A zero bias adds nothing to a zero row, and the row is the news."""
        role = self._roles[source]
        return not role & InputKind.BATCH, role is InputKind.CONSTANT

    def _is_flat(self, op: Op, source: Value, support: np.ndarray) -> bool:
        experiments, array = self._experiments, self._experiments.array(source)
        noise = 0.02 * (np.abs(array.data) + 1e-3) * experiments.random.uniform(-1, 1, support.shape) * support
        moved = Array(np.asarray(array.data + noise), "float64").astype(array.dtype)
        call = experiments.call(op).with_input(op.inputs.index(source), moved)
        result = experiments.run(call).outputs[op.outputs.index(self.value)]
        return result is not None and bool((result.data[self.mask] == self._elements()).mean() >= 0.5)

    def _in_flat_part(self, op: Op, source: Value, support: np.ndarray) -> Explanation | None:
        if is_saturated(self._experiments, self.value, self.mask, source):
            return saturated(self._experiments, self.value, self.mask, source, support)
        role = self._roles[source] & ~InputKind.TABLE
        if role == InputKind.BATCH:
            return self._in_batch("clamped_batch", source, support, op)
        if role == InputKind.WEIGHT:
            return self._in_weights("clamped_weight", source, op)
        return explain(CauseKind.FORMULA, "clamped", op, result=self._result())

    def _at_start(self) -> Explanation:
        role, elements = self._roles[self.value], self._elements()
        if role == InputKind.BATCH:
            if np.isinf(elements).any():
                return self._in_batch("all_masked", self.value, self.mask)
            is_constant = len(np.unique(elements)) == 1
            return self._in_batch("constant_batch" if is_constant else "degenerate_batch", self.value, self.mask)
        if role is InputKind.WEIGHT and not (
            self._picked_by_batch() and len(np.unique(self._experiments.array(self.value).data)) > 1
        ):
            return self._in_weights("round_weight", self.value)
        if role is InputKind.GRADIENT:
            return explain(
                CauseKind.FORMULA, "round_gradient", None, self._roles.name_of(self.value), result=self._result()
            )
        if role is InputKind.CARRIED:
            raise NoEvidence
        return self._at_constant(None)

    def _picked_by_batch(self) -> Value | None:
        return next((each for each in self._choosers if self._roles[each] & ~InputKind.TABLE == InputKind.BATCH), None)

    def _at_constant(self, op: Op | None) -> Explanation:
        """A constant of the program got here by itself, or because something picked it."""
        chooser, result = self._picked_by_batch(), self._result()
        if chooser is not None and not self._is_by_design():
            id = "all_masked" if np.isinf(result) else "picked_by_batch"
            return self._in_batch(id, chooser, None, op)
        nearby = list(ancestor_ops(self._culprit.inputs))[:_NEARBY_OPS]
        few = too_few_in([each for each in nearby if each.site == self._culprit.site])
        if few is not None:
            return few
        if any(self._roles[each] & (InputKind.CARRIED | InputKind.GRADIENT) for each in self._choosers):
            raise NoEvidence
        if any(
            self._roles[each] & InputKind.RANDOM and not self._roles[each] & InputKind.WEIGHT for each in self._choosers
        ):
            return explain(CauseKind.FORMULA, "picked_at_random", op, self._roles.name_of(self.value), result=result)
        if op is None:
            return explain(CauseKind.FORMULA, "table", None, self._roles.name_of(self.value), result=result)
        is_picked = any(self._roles[each] & (InputKind.BATCH | InputKind.WEIGHT) for each in self._choosers)
        return explain(CauseKind.FORMULA, "clamped" if is_picked else "constant", op, result=result)

    def _is_by_design(self) -> bool:
        """Every sample has such elements, as every one-hot row has zeros."""
        mask = self._failing.mask
        has_samples = mask.ndim > 1 and 1 < len(mask) == self._roles.batch_size
        is_in_each = has_samples and bool(mask.reshape(len(mask), -1).any(axis=1).all())
        return is_in_each and any(op.name == "one_hot" for op in ancestor_ops([self.value]))

    def _empty_count(self) -> Explanation | None:
        """The divisor counts the elements that a mask picks, over the whole batch, and there are none."""
        divisor = self._failing.value
        is_per_sample = divisor.shape[:1] == [self._roles.batch_size] and self._roles.batch_size != 1
        sums = [op for op in [*self._path, self.value.producer] if op is not None and op.name == "sum"]
        if self._culprit.name != "divide" or is_per_sample or not sums or self._failing.elements.any():
            return None
        counted = sums[-1].inputs[0]
        is_plain = all(op.name in traits.MOVERS | {"sum", "one_hot"} for op in self._path)
        if is_plain and np.isin(self._experiments.array(counted).data, (0, 1)).all():
            return explain(CauseKind.TOO_FEW, "empty_count", sums[-1])
        return None

    def _coincidence(self, op: Op) -> Explanation:
        """Ordinary values cancel exactly. Whatever ends that when it is jittered is what made them equal."""
        ops = ops_behind([self.value], _WHOLE_STEP)
        made = {value for each in ops for value in each.outputs}
        starts = list(dict.fromkeys(value for each in ops for value in each.inputs if value not in made))
        ops = [each for each in ops if not any(map(self._roles.starts_the_batch, each.outputs))]
        batch = [each for each in [*starts, *made] if self._roles.starts_the_batch(each)]
        for start in sorted(batch, key=lambda each: (not is_real(each), each.time))[:_MAX_INPUTS_TRIED]:
            if self._moves_with({start}, ops):
                is_cancelled = is_round(self._elements())
                return self._in_batch("equal_in_batch", start, None, op) if is_cancelled else self._singular(start)
        if any(
            value.producer is not None and self._roles[value] & InputKind.BATCH
            for value in starts
            if value not in batch
        ):
            raise NoEvidence  # part of the way from the batch could not be run again
        weights = [value for value in starts if self._roles[value] is InputKind.WEIGHT]
        if weights and self._moves_with(set(weights), ops):
            return explain(CauseKind.WEIGHTS, "equal_weights", op, self._roles.name_of(weights[0]))
        if any(self._roles[value] in (InputKind.CARRIED, InputKind.GRADIENT) for value in starts):
            raise NoEvidence
        few = too_few_in(list(ancestor_ops([self.value]))[:_NEARBY_OPS])
        if few is None and self._moves_with(set(filter(is_real, [*batch, *weights])), ops, share=1.0):
            raise NoEvidence  # it is flat here, but not everywhere
        return few or explain(CauseKind.FORMULA, "always_equal", op)

    def _singular(self, start: Value) -> Explanation:
        """Ordinary values, as those of a singular matrix are. They move with any change, and the fault may stay."""
        value = self._failing.value
        ops = [op for op in ops_behind([value], _WHOLE_STEP) if not any(map(self._roles.starts_the_batch, op.outputs))]
        if still_fails(self._experiments, self._hop, value, self._experiments.jittered(value, {start}, ops, _SLIGHTLY)):
            raise NoEvidence
        return self._in_batch("singular_batch", start, None, self._culprit)

    def _moves_with(self, jittered: set[Value], ops: list[Op], share: float = _SLIGHTLY) -> bool:
        elements = self._elements()
        gaps = np.abs(self._experiments.jittered(self.value, jittered, ops, share).data[self.mask] - elements)
        return bool((gaps > 1e-9 + 1e-6 * np.abs(elements)).any())

    def from_outside(self) -> Explanation | None:
        """The elements are well outside the domain. Sums and products are followed to the term that put them there."""
        while self.value.producer is not None and not self._roles.starts_the_batch(self.value):
            op = self.value.producer
            if op.name not in traits.MOVERS | traits.PICKERS | traits.SIGN_KEEPERS or not can_rerun(op):
                break
            supports = self._experiments.supports(self.value, self.mask)
            varying = [source for source in supports if self._roles[source] is not InputKind.CONSTANT]
            if len(varying) > 1 and op.name != "subtract" and (self._elements() < 0).all():
                varying = [source for source in varying if self._experiments.at(source, supports[source]).min() < 0]
            if len(varying) != 1:
                break
            self._go_to(varying[0], supports[varying[0]])
        finding = self._outside_at_end()
        if finding is not None:
            finding.path = self._path
        return finding

    def _outside_at_end(self) -> Explanation | None:
        role, mask = self._roles[self.value] & ~InputKind.TABLE, self._all_outside()
        worst = float(self._failing.elements[np.abs(self._failing.elements).argmax()])
        rows = mask.reshape(len(mask), -1).any(axis=1) if mask.ndim else mask
        if role == InputKind.BATCH and (rows.mean() <= 0.5 or mask.mean() <= 0.1) and mask.size > 1:
            return self._in_batch("outside_in_batch", self.value, self.mask, self.value.producer, worst)
        weight = self.value if role == InputKind.WEIGHT else self._negative_weight()
        if weight is not None and self._incident.run_history.updates:
            return self._in_weights("stepped_outside", weight, None, worst)
        if role & InputKind.CARRIED and self.value.producer is None:
            return None
        maker = self._path[0] if self._path else self.value.producer
        if maker is None:
            return explain(CauseKind.FORMULA, "outside_as_given", None, self._roles.name_of(self.value), result=worst)
        return explain(CauseKind.FORMULA, "outside", maker, result=worst, count=int(mask.sum()), size=mask.size)

    def _all_outside(self) -> np.ndarray:
        """The walk from the harm may have come by only some of the elements at which the op failed."""
        given, result = self._experiments.array(self._failing.value), self._experiments.array(self._culprit.outputs[0])
        if self._culprit.name not in traits.ELEMENTWISE or given.data.shape != result.data.shape:
            return self._failing.mask
        return self._failing.mask | (result.bad() & ~given.bad())

    def _negative_weight(self) -> Value | None:
        """A product of inputs that are never negative, with a weight that has few negative entries."""
        op = self.value.producer
        if op is None or op.name not in traits.DENSE or len(op.inputs) < 2 or (self._elements() >= 0).any():
            return None
        given, weight = (self._experiments.array(value).data for value in op.inputs[:2])
        is_weight = self._roles[op.inputs[1]] & ~InputKind.TABLE == InputKind.WEIGHT
        return op.inputs[1] if is_weight and given.min() >= 0 and 0 < (weight < 0).mean() < 0.3 else None

    def _start_behind(self, value: Value, role: InputKind) -> Value:
        behind = [value, *(each for op in ancestor_ops([value]) for each in op.inputs)]
        if role is InputKind.BATCH:
            return next(filter(self._roles.starts_the_batch, behind), value)
        return next((each for each in behind if each.producer is None and self._roles[each] is role), value)

    def _in_batch(
        self, id: str, value: Value, mask: np.ndarray | None, op: Op | None = None, result: float | None = None
    ) -> Explanation:
        name = self._roles.name_of(self._start_behind(value, InputKind.BATCH))
        finding = explain(CauseKind.BATCH, id, op, name, result=self._result() if result is None else result)
        finding.value, finding.mask = (self.value, self.mask) if mask is None else (value, mask)
        return finding

    def _in_weights(self, id: str, value: Value, op: Op | None = None, result: float | None = None) -> Explanation:
        name = self._roles.name_of(self._start_behind(value, InputKind.WEIGHT))
        return explain(CauseKind.WEIGHTS, id, op, name, result=self._result() if result is None else result)

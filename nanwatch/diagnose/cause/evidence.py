"""Defines what a detector is given: one read-only class for each question that can be asked about a fault.

What takes an experiment is worked out when a detector first reads it, and only once.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np

from ...core import traits
from ...fault import Rerun
from ...framework.tensors import Tensor
from ...replay.graph import Op, Value
from ..ancestry import ancestor_values
from ..blame.propagation import BadResult
from ..experiments import Experiments, NoEvidence, is_real
from ..incident import Harm, Incident
from ..step_inputs import InputKind, StepInputs
from ..weight_writes import WeightWrite
from .cancellation import Cancellation
from .explanation import CauseKind, Explanation, explain
from .failing_input import FailingInput, find_failing_input
from .largest_inputs import LARGE, VERY_LARGE, LargestInputs, follow_largest_inputs


@dataclass(frozen=True, eq=False)
class Evidence:
    """What every detector can read: the step, and through it the history of the run."""

    incident: Incident


@dataclass(frozen=True, eq=False)
class TraceEvidence(Evidence):
    """What a detector can read if the step has been traced."""

    experiments: Experiments
    step_inputs: StepInputs


class _InputSearch(NamedTuple):
    """The outcome of looking for an op's failing input."""

    failing: FailingInput | None
    is_complete: bool


@dataclass(frozen=True, eq=False)
class OpEvidence(TraceEvidence):
    """Asks why an op gave a non-finite result."""

    result: BadResult
    traced_ops: Sequence[Op]
    verdict: str
    reruns: Sequence[Rerun]

    @property
    def op(self) -> Op:
        return self.result.op

    @property
    def fails_on_cpu(self) -> bool:
        """Whether the op failed again on the CPU. Experiments run there, so otherwise they show nothing."""
        return any(rerun.where == "cpu" and rerun.outcome in ("NaN", "Inf") for rerun in self.reruns)

    @property
    def failing(self) -> FailingInput | None:
        """The input and the elements at which the op failed, if they were found."""
        return self._input_search.failing

    @property
    def fails_for_any_values(self) -> bool:
        """Whether experiments have shown that no other values of its inputs would have helped."""
        return self._input_search.is_complete and self.failing is None

    @functools.cached_property
    def _input_search(self) -> _InputSearch:
        if not self.fails_on_cpu:
            return _InputSearch(None, is_complete=False)
        try:
            failing = find_failing_input(self.experiments, self.result, is_overflow=self.verdict == "precision")
        except NoEvidence:
            return _InputSearch(None, is_complete=False)
        return _InputSearch(failing, is_complete=True)

    def values_given(self) -> list[Value]:
        """List the values that the failed computation took. A gradient depends on all of the step."""
        values = list(self.op.inputs)
        if self.result.run is not None:
            for op in self.traced_ops:
                values.extend(op.inputs)
        return values


@dataclass(frozen=True, eq=False)
class WalkEvidence(TraceEvidence):
    """Says where the elements at which an op failed have been followed back to."""

    culprit: BadResult
    failing: FailingInput  # where the walk began
    value: Value  # with `mask`, where it stopped
    mask: np.ndarray
    path: Sequence[Op]  # the ops that it went through, in the order in which they ran

    @property
    def elements(self) -> np.ndarray:
        """The elements at which the walk stopped."""
        return self.experiments.at(self.value, self.mask)

    def explain(
        self, kind: CauseKind, message_id: str, /, op: Op | None = None, subject: str | None = None, **fields: Any
    ) -> Explanation:
        """Make an explanation that has the walk's path. One in the batch also has the walk's elements."""
        explanation = explain(kind, message_id, op, subject, **fields).through(self.path)
        if kind is CauseKind.BATCH:
            return explanation.in_elements(self.value, self.mask)
        return explanation


class WalkEnd(enum.Enum):
    """Why a walk from the edge of a domain went no further."""

    START = "the value is an input of the step"
    RANDOM = "its op draws random numbers"
    EMPTY = "an input of its op has no elements"
    CONSTANT = "its op writes a constant there"
    HIDDEN_NAN = "its op made the elements from NaN in `source`"
    CANCELLED = "ordinary values cancel exactly in its op"
    FLAT = "its op gives the same for all values near those of `source`"


@dataclass(frozen=True, eq=False)
class EdgeEvidence(WalkEvidence):
    """Asks why some elements are exactly on the edge of an op's domain: 0, or 1, or equal to each other."""

    stop: WalkEnd
    selectors: Sequence[Value]  # the conditions and indices that picked the elements on the way
    source: Value | None = None  # the input of the op that matters, for the stops that name one
    source_mask: np.ndarray | None = None

    @property
    def op(self) -> Op:
        """The op at which the walk stopped. There is none for WalkEnd.START."""
        assert self.value.producer is not None
        return self.value.producer

    @property
    def constant_op(self) -> Op | None:
        """The op that wrote a constant, if the walk stopped at one."""
        if self.stop is WalkEnd.CONSTANT:
            return self.op
        return None

    @property
    def number(self) -> float:
        """One of the elements, for a sentence."""
        return float(self.elements[0].real)

    def starts_at(self, kind: InputKind) -> bool:
        """Return whether the walk stopped at an input of the step of this kind."""
        return self.stop is WalkEnd.START and self.step_inputs.kind_of(self.value) == kind

    def selector_from_batch(self) -> Value | None:
        """Find the ids, lengths or masks of the batch that picked the elements, if any did."""
        for selector in self.selectors:
            if self.step_inputs.depends_only_on(selector, InputKind.BATCH):
                return selector
        return None

    @functools.cached_property
    def cancellation(self) -> Cancellation:
        """The experiments for WalkEnd.CANCELLED."""
        return Cancellation(self.experiments, self.step_inputs, self.value, self.mask)


@dataclass(frozen=True, eq=False)
class OutsideEvidence(WalkEvidence):
    """Asks why some elements are well outside an op's domain."""

    turned_by: Op | None = None  # the op on the path that made them negative, from numbers that were not

    @property
    def held_number(self) -> float:
        """The worst of the elements at which the walk stopped, for a sentence."""
        elements = self.elements
        if self.number < 0 and elements.min() < 0:
            return float(elements.min())
        return float(elements[np.abs(elements).argmax()])

    @property
    def number(self) -> float:
        """The largest of the elements at which the op failed, for a sentence."""
        elements = self.failing.elements
        return float(elements[np.abs(elements).argmax()])

    @functools.cached_property
    def all_outside(self) -> np.ndarray:
        """Every element at which the op failed. The walk from the harm may have come by only some of them."""
        op = self.culprit.op
        given = self.experiments.array(self.failing.value)
        output = self.experiments.array(op.outputs[0])
        if op.name not in traits.ELEMENTWISE or given.data.shape != output.data.shape:
            return self.failing.mask
        return self.failing.mask | (output.bad() & ~given.bad())


class WeightGrowth(NamedTuple):
    """How far a weight has grown."""

    weight: Value
    factor: float  # its peak over that of its layer's first weights


@dataclass(frozen=True, eq=False)
class SizeEvidence(TraceEvidence):
    """Asks why values are too large. Either the op overflowed on them, or they may be behind a `symptom`."""

    about_op: OpEvidence
    values: Sequence[Value]
    symptom: Explanation | None

    @classmethod
    def about(cls, op: OpEvidence, values: Sequence[Value], symptom: Explanation | None = None) -> SizeEvidence:
        return cls(op.incident, op.experiments, op.step_inputs, op, values, symptom)

    @property
    def is_overflow(self) -> bool:
        return self.symptom is None

    @property
    def is_sensitive_to_size(self) -> bool:
        """Whether the op overflowed, or one before it rounded. Any other symptom is seldom a matter of size."""
        return self.symptom is None or self.symptom.kind is CauseKind.ROUNDING

    @functools.cached_property
    def ancestors(self) -> Sequence[Value]:
        """The values, and all that they were computed from."""
        return ancestor_values(list(self.values))

    @functools.cached_property
    def leaves(self) -> Sequence[Value]:
        """The floating-point inputs of the step among the ancestors."""
        return [value for value in self.ancestors if value.producer is None and is_real(value)]

    @functools.cached_property
    def most_grown(self) -> WeightGrowth | None:
        """The weight among the ancestors that has grown most, if they include any weight."""
        growths = []
        for leaf in self.leaves:
            if self.step_inputs.kind_of(leaf) is InputKind.WEIGHT:
                growths.append(WeightGrowth(leaf, self.incident.run_history.growth_of(leaf.original, leaf.peak)))
        return max(growths, key=lambda growth: growth.factor, default=None)

    @functools.cached_property
    def huge_sources(self) -> set[Value]:
        """The values that lead to the culprit's inputs, or to its gradients, through nothing but large values."""
        culprit = self.about_op.op
        queue = list(culprit.inputs)
        run = self.about_op.result.run
        if run is not None and any(gradient.peak >= LARGE for gradient in culprit.upstream(run).values()):
            queue = list(self.values)
        sources = set()
        for value in queue:
            if value.peak >= LARGE and value not in sources:
                sources.add(value)
                if value.producer is not None:
                    queue.extend([*value.producer.inputs, *value.producer.inner.values()])
        return sources

    @functools.cached_property
    def largest_inputs(self) -> LargestInputs | None:
        """Where the size came from within this step. It is known only for an overflow at an input of the op."""
        if not self.is_overflow:
            return None
        failing = self.about_op.failing
        if failing is None or failing.value.gradient_of is not None:
            return None
        return follow_largest_inputs(failing, self.about_op.op, self.step_inputs)


@dataclass(frozen=True, eq=False)
class GrowthEvidence(Evidence):
    """Asks what has driven training to the `symptom`: grown weights, a saturated op or a huge gradient."""

    symptom: Explanation
    step: OpEvidence | None = None  # there is none if an update failed

    @property
    def has_diverged(self) -> bool:
        return self.symptom.kind is CauseKind.DIVERGENCE

    @property
    def has_negative_loss(self) -> bool:
        """Whether the last finite loss was below 0."""
        losses = self.incident.run_history.losses
        return bool(losses.size and losses[-1] < 0)

    def explain(
        self, kind: CauseKind, message_id: str, /, op: Op | None = None, subject: str | None = None, **fields: Any
    ) -> Explanation:
        """Make an explanation whose sentence ends with that of the symptom."""
        return explain(kind, message_id, op, subject, symptom=self.symptom.why, **fields).without_trials()


@dataclass(frozen=True, eq=False)
class UnreproducedEvidence(Evidence):
    """Asks why a step did harm, when it is finite in a replay."""


@dataclass(frozen=True, eq=False)
class DatumEvidence(TraceEvidence):
    """Asks why a value that no op computed is non-finite."""

    datum: Value
    tensor: Tensor | None  # the program's tensor that holds it
    name: str | None


@dataclass(frozen=True, eq=False)
class UpdateEvidence(Evidence):
    """Asks why an update left non-finite weights or state. Its gradients were finite, or it would not have run."""

    harm: Harm
    write: WeightWrite
    gradient: float | None  # the peak of the weight's last gradient

    @property
    def has_huge_gradient(self) -> bool:
        return self.gradient is not None and self.gradient > VERY_LARGE

    def explain(self, kind: CauseKind, message_id: str, /, **fields: Any) -> Explanation:
        """Make an explanation whose sentences can name the optimizer, its rate, the gradient and these fields."""
        return explain(
            kind,
            message_id,
            subject=self.harm.name,
            optimizer=self.write.optimizer,
            rate=self.write.learning_rate,
            gradient=self.gradient,
            **fields,
        )


@dataclass(frozen=True, eq=False)
class WriteEvidence(Evidence):
    """Asks why weights or optimizer state are non-finite after something other than an update."""

    harm: Harm
    write: WeightWrite


@dataclass(frozen=True, eq=False)
class InitialValueEvidence(Evidence):
    """Asks where a tensor that was non-finite from the start got its values."""

    tensor: Tensor
    name: str | None

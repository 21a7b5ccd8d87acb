"""Suggests the changes that may make a failing step finite. `_SUGGESTIONS` lists them for each kind of cause."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np

from ..core import traits
from ..core.arrays import HALF_TYPES
from ..framework.tensors import Tensor
from ..messages import say
from ..replay.changes import Bounded, FiniteMasks, Nudge, StableForm, StepChange, WiderType, WithoutSamples
from ..replay.graph import Op
from ..replay.tracer import Tracer
from .cause.explanation import CauseKind, Explanation, name_with_place
from .cause.failing_input import FailingInput, FailureMode
from .samples import Rows
from .step_inputs import InputKind, StepInputs

_NEAR_EDGE = 1e-4  # how far an element may be from the edge of a domain
_NEAR_ONE = 1.01  # a value with a larger peak is not meant to lie between -1 and 1
_EPSILON = 1e-6
_HALF_EPSILON = 1e-3
_FINITE_MASK = -1e9
_LARGEST_EXPONENT = 20.0  # the square of its `exp` still fits in float32
_HALF_FINITE_MASK = -1e4


class Wording(NamedTuple):
    """The name of a trial, and the advice to give if it works."""

    name: str
    advice: str | None


class Remedy(NamedTuple):
    """One trial. Its `changes` are tried in turn until one can run, and `word` then describes that one."""

    changes: Sequence[StepChange]
    word: Callable[[StepChange], Wording]


class RemedyInputs(NamedTuple):
    """What is known about a fault when its remedies are chosen."""

    explanation: Explanation
    op: Op | None  # the culprit, unless that is a datum
    failing: FailingInput | None
    rows: Rows | None  # of the affected samples
    step_inputs: StepInputs
    tracer: Tracer
    drifter: Op | None  # the op whose result training has been moving towards its limit

    def ops_from_cause(self) -> list[Op]:
        """List the ops from the cause to the culprit, both included."""
        ops = [self.explanation.op, *self.explanation.path, self.op]
        return [op for op in ops if op is not None]


def remedies_for(known: RemedyInputs) -> list[Remedy]:
    """List the remedies that are worth a trial, the best first."""
    remedies: list[Remedy] = []
    if not known.explanation.allows_trials:
        return remedies
    for suggest in _SUGGESTIONS.get(known.explanation.kind, _OTHER_SUGGESTIONS):
        remedy = suggest(known)
        if remedy is not None:
            remedies.append(remedy)
    return remedies


def _without_samples(known: RemedyInputs) -> Remedy | None:
    """Leave the affected samples out. If the step needs a batch of that size, put other samples in their place."""
    rows = known.rows
    if rows is None:
        return None
    positions = rows.positions
    size = known.step_inputs.batch_size or 0
    keeps_size_choices = [False, True]
    if rows.start is not None and rows.start.shape[0] != known.step_inputs.batch_size:
        # The batch was cut from a larger tensor. The rows are replaced in that one, so that the cut stays valid.
        positions = list(rows.in_start)
        size = rows.start.shape[0]
        keeps_size_choices = [True]
    if not positions or len(positions) >= size:
        return None

    batch_ids = set()
    for leaf in known.tracer.values.leaves:
        if known.step_inputs.kind_of(leaf) in (InputKind.BATCH, InputKind.CARRIED):
            batch_ids.add(id(leaf.original))
    changes = [WithoutSamples(positions, size, batch_ids, keeps, known.tracer.ops) for keeps in keeps_size_choices]

    def word(change: StepChange) -> Wording:
        is_replaced = change is changes[-1]
        return Wording(_name_of_sample_trial(len(positions), is_replaced), say("advice.samples"))

    return Remedy(changes, word)


def _name_of_sample_trial(count: int, is_replaced: bool) -> str:
    if is_replaced and count == 1:
        return say("trial.replaced_one", count=count)
    if is_replaced:
        return say("trial.replaced", count=count)
    if count == 1:
        return say("trial.without_one", count=count)
    return say("trial.without", count=count)


def _without_samples_as_a_test(known: RemedyInputs) -> Remedy | None:
    """Leave the samples out to show that only they are affected. They are valid, so this is never the advice."""
    remedy = _without_samples(known)
    if remedy is None:
        return None
    word = remedy.word
    return Remedy(remedy.changes, lambda change: Wording(word(change).name, None))


def _stable_form(known: RemedyInputs) -> Remedy | None:
    """Use the stable form of a formula, such as `log_sigmoid(x)` for `log(sigmoid(x))`."""
    if known.failing is None:
        return None
    places = {op.place for op in known.ops_from_cause() if op.name in ("sigmoid", "softmax", "exp")}
    if not places:
        return None
    change = StableForm(places)

    def word(_: StepChange) -> Wording:
        forms = list(change.forms)  # known only after the trial has run
        form = forms[0]
        if "log_sigmoid_of_minus" in forms:
            form = "log_sigmoid_of_minus"
        return Wording(say(f"trial.{form}"), say(f"advice.{form}"))

    return Remedy([change], word)


def _wider_type(known: RemedyInputs) -> Remedy | None:
    """Run the ops in a wider type, from where the precision was lost to the culprit."""
    if known.failing is None:
        return None
    ops = known.ops_from_cause()
    if known.explanation.lost_in:
        ops = sorted({*known.explanation.lost_in, *ops}, key=lambda op: op.time)
    dtypes = [op.outputs[0].dtype for op in ops if op.outputs]
    half_dtypes = [dtype for dtype in dtypes if dtype in HALF_TYPES]
    narrow_dtype = dtypes[0]
    if half_dtypes:
        narrow_dtype = half_dtypes[0]
    if narrow_dtype == "float64":
        return None
    change = WiderType({op.place for op in ops}, narrow_dtype)

    first = ops[0].api or ops[0].name
    last = ops[-1].api or ops[-1].name
    if first == last:
        name = say("trial.wider_op", first=first, last=last, dtype=change.dtype)
    else:
        name = say("trial.wider", first=first, last=last, dtype=change.dtype)
    if known.drifter is not None and change.dtype == "float64":  # the value would drift on, to the limit of that type
        return _simple_remedy(change, name, None)
    return _simple_remedy(change, name, _advice_on_wider_type(ops, narrow_dtype, change.dtype))


def _advice_on_wider_type(ops: list[Op], narrow_dtype: str, wide_dtype: str) -> str:
    culprit = ops[-1]
    if culprit.name == "cast":
        return say("advice.no_cast", op=name_with_place(culprit), dtype=narrow_dtype)
    if culprit.execution_state.amp:
        names: list[str] = []
        for op in ops:
            names.extend(traits.AMP_NAMES.get(op.name, [op.name]))
        quoted = ", ".join(f'"{name}"' for name in dict.fromkeys(names))
        return say("advice.black_list", op=culprit.api or culprit.name, names=quoted)
    if len(set(ops)) == 1:
        return say("advice.wider_op", op=name_with_place(ops[0]), dtype=wide_dtype)
    return say("advice.wider", op=name_with_place(ops[0]), dtype=wide_dtype)


def _wider_than_float16(known: RemedyInputs) -> Remedy | None:
    """Use a wider type, but only if the culprit overflowed in float16."""
    if known.op is None or known.failing is None:
        return None
    if known.failing.mode is FailureMode.HUGE and known.op.outputs[0].dtype == "float16":
        return _wider_type(known)
    return None


def _bounded_drift(known: RemedyInputs) -> Remedy | None:
    """Put a floor or a clip on the op whose result training moves towards its limit."""
    op = known.drifter
    failing = known.failing
    if op is None or failing is None or not op.is_called_directly or op.outputs[0].dtype in HALF_TYPES:
        return None
    fields = {"op": op.api or op.name, "place": name_with_place(op)}
    change: StepChange
    if failing.mode is FailureMode.HUGE:
        change = Nudge(op.place, 0, lambda tensor: tensor.clip(max=_LARGEST_EXPONENT))
        message_id = "ceiling"
        fields["bound"] = f"{_LARGEST_EXPONENT:g}"
    elif op.name in ("softplus", "exp"):
        change = Bounded(op.place, _EPSILON, None)
        message_id = "result_floor"
        fields["low"] = f"{_EPSILON:g}"
    else:
        low = _EPSILON
        if op.name == "tanh":
            low = _EPSILON - 1
        change = Bounded(op.place, low, 1 - _EPSILON)
        message_id = "result_clip"
        fields["low"] = f"{low:.7g}"
        fields["high"] = f"{1 - _EPSILON:.7g}"
    return _simple_remedy(change, say(f"trial.{message_id}", **fields), say(f"advice.{message_id}", **fields))


def _finite_masks(known: RemedyInputs) -> Remedy | None:
    """Mask with a large finite number in place of -Inf, on the culprit's line."""
    culprit = known.op
    failing = known.failing
    if culprit is None or failing is None or not np.isneginf(failing.elements).any():
        return None
    number = _FINITE_MASK
    if failing.value.dtype in HALF_TYPES:
        number = _HALF_FINITE_MASK
    change = FiniteMasks({op.place for op in known.tracer.ops if op.site == culprit.site}, number)
    return _simple_remedy(change, say("trial.finite_masks", number=number), say("advice.finite_masks", number=number))


def _away_from_edge(known: RemedyInputs) -> Remedy | None:
    """Move the failing input a little away from the edge of the op's domain, with an epsilon or a clip.

    An input that is well outside the domain gets no such trial, since it would hide a mistake in the formula.
    """
    culprit = known.op
    failing = known.failing
    if culprit is None or failing is None or failing.value not in culprit.inputs:
        return None
    if not culprit.is_called_directly:  # nobody can put an epsilon inside one of Paddle's functions
        return None
    if not _is_near_an_edge(failing, known.explanation.kind):
        return None

    epsilon = _EPSILON
    if failing.value.dtype in HALF_TYPES:
        epsilon = _HALF_EPSILON
    choice = _choose_move(culprit, failing, epsilon)
    if choice is None:
        return None
    message_id, move = choice
    change = Nudge(culprit.place, culprit.inputs.index(failing.value), move)
    fields = {"op": culprit.api or culprit.name, "epsilon": epsilon, "bound": f"{1 - epsilon:.7g}"}
    return _simple_remedy(change, say(f"trial.{message_id}", **fields), say(f"advice.{message_id}", **fields))


def _is_near_an_edge(failing: FailingInput, kind: CauseKind) -> bool:
    edges = np.round(failing.elements)
    if not np.isfinite(edges).all():
        return False
    if kind is CauseKind.ROUNDING:
        return True
    return failing.mode is FailureMode.EDGE and bool(np.abs(failing.elements - edges).max() <= _NEAR_EDGE)


def _choose_move(culprit: Op, failing: FailingInput, epsilon: float) -> tuple[str, Callable[[Tensor], Tensor]] | None:
    """Return the id of the sentences, and the function that moves the input away from 0, or from -1 and 1."""
    edges = np.round(failing.elements)
    if not edges.any():
        if failing.elements.min() < 0:
            return "floor", lambda tensor: tensor.clip(min=epsilon)
        if culprit.name == "divide":
            return "epsilon_divisor", lambda tensor: tensor + epsilon
        return "epsilon", lambda tensor: tensor + epsilon
    if (np.abs(edges) == 1).all() and failing.value.peak < _NEAR_ONE:
        return "inside_one", lambda tensor: tensor.clip(epsilon - 1, 1 - epsilon)
    return None


def _simple_remedy(change: StepChange, name: str, advice: str | None) -> Remedy:
    return Remedy([change], lambda _: Wording(name, advice))


# What to try for each kind of cause, the best remedy first. A function that does not apply returns None.
_SUGGESTIONS: dict[CauseKind, Sequence[Callable[[RemedyInputs], Remedy | None]]] = {
    CauseKind.BATCH: (_without_samples, _stable_form, _wider_than_float16, _away_from_edge, _finite_masks),
    CauseKind.ROUNDING: (_stable_form, _bounded_drift, _wider_type, _away_from_edge, _without_samples_as_a_test),
    CauseKind.KERNEL: (_stable_form, _wider_type, _finite_masks),
    CauseKind.FORMULA: (_wider_than_float16, _away_from_edge, _finite_masks),
    CauseKind.WEIGHTS: (_wider_than_float16, _away_from_edge),
    CauseKind.TOO_FEW: (_wider_than_float16, _away_from_edge),
    CauseKind.DIVERGENCE: (),
}
_OTHER_SUGGESTIONS = (_wider_than_float16,)

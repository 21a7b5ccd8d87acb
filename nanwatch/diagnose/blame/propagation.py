"""Takes one step back from a non-finite value: did this op make it, or only pass it on?"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Callable, Iterable, Optional

import numpy as np

from ...core import traits
from ...core.arrays import Array
from ...core.calls import OpCall, Target
from ...framework import intercept
from ...replay.graph import NAN, NEGINF, NotKept, Op, Pass, Value, kinds_of
from ...replay.rerun import CannotRerun, rerun

# The elements that did the harm. None stands for all the non-finite ones.
Mask = Optional[np.ndarray]


@dataclass(frozen=True, eq=False)
class BadResult:
    """A non-finite output or gradient of an op.

    With a `source`, the op only passed that value on. Without one, the op made the non-finite value itself.
    """

    op: Op
    value: Value
    mask: Mask
    source: Value | None = None
    source_mask: Mask = None

    @property
    def run(self) -> Pass | None:
        """The backward pass that computed the value, or None if it is an output."""
        if self.value.gradient_of is None:
            return None
        _, run = self.value.gradient_of
        return run

    @property
    def target(self) -> Target:
        """Where the value is among the results when the op runs again."""
        if self.value.gradient_of is None:
            return Target(backward=False, index=self.op.outputs.index(self.value), mask=self.mask)
        variable, _ = self.value.gradient_of
        return Target(backward=True, index=self.op.inputs.index(variable), mask=self.mask)

    @property
    def turns_inf_into_nan(self) -> bool:
        if self.source is None or self.source.bad & NAN:
            return False
        return bool(self.value.bad & NAN)

    def harmful_elements(self) -> np.ndarray:
        if self.mask is None:
            return _array_of(self.value).bad()
        return self.mask

    def passed_on_from(self, source: Value, source_mask: Mask = None) -> BadResult:
        """Return a copy that says where the op got the non-finite value from."""
        return dataclasses.replace(self, source=source, source_mask=source_mask)

    def is_reproduced_by(self, call: OpCall) -> bool:
        """Run a variant of the op's call, and return whether a harmful element is still non-finite."""
        target = self.target
        outcome = rerun(call, self.op.device)
        return bool(target.bad_in(target.of(outcome)).any())


def non_finite_among(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.bad]


def worst_elements(array: Array, within: Mask = None) -> Mask:
    """Pick the non-finite elements that are most likely to be accidents: NaN, else +Inf, else -Inf.

    Only those in `within` count, if it has any.
    """
    bad = array.bad()
    candidates = bad
    if within is not None and within.shape == bad.shape and (bad & within).any():
        candidates = bad & within
    for of_one_kind in (np.isnan(array.data), array.data == np.inf):
        if (candidates & of_one_kind).any():
            candidates = candidates & of_one_kind
            break
    if np.array_equal(candidates, bad):
        return None
    return candidates


def examine_collective(value: Value, mask: Mask) -> BadResult | None:
    """Step back from the result of a collective. Return None if the non-finite value is from other ranks.

    Where several ranks sent a non-finite value, each follows its own.
    """
    op = value.producer
    assert op is not None
    sent = non_finite_among(op.sent or ())
    kinds_by_sender = op.bad_senders or {}
    has_received_nan = any(kinds & NAN for kinds in kinds_by_sender.values())
    if sent and (kinds_of(sent) & NAN or not has_received_nan):
        return BadResult(op, value, mask, _likeliest(sent))
    if op.bad_senders == {}:  # no other rank sent one; None would mean that this is not known
        return BadResult(op, value, mask)
    return None


def examine_forward(value: Value, mask: Mask) -> BadResult:
    """Step back from a non-finite output of an op."""
    op = value.producer
    assert op is not None
    result = BadResult(op, value, mask)
    inner = op.inner.get(value)
    if inner is not None and inner.bad:
        return result.passed_on_from(inner, mask)
    bad_inputs = non_finite_among(op.inputs)
    if not bad_inputs:
        return result

    likeliest = _likeliest(bad_inputs)
    has_one_source = len({each.source for each in bad_inputs}) == 1
    is_obvious = mask is None and likeliest.bad & NAN and has_one_source
    if is_obvious and _surely_passes_on(op, value):
        return result.passed_on_from(likeliest)

    try:
        call = op.as_call()
        if value.kept is not None:
            result = BadResult(op, value, worst_elements(_array_of(value), mask))
        return _test_forward(result, call, bad_inputs)
    except (NotKept, CannotRerun):
        if likeliest.shape == value.shape:
            return result.passed_on_from(likeliest, mask)
        return result.passed_on_from(likeliest)


def _test_forward(result: BadResult, call: OpCall, bad_inputs: list[Value]) -> BadResult:
    """Run the op again with its non-finite inputs replaced, to see whether they are what matters."""
    is_masking = result.op.name in traits.MASK_CARRIERS and all(_is_like_a_mask(each) for each in bad_inputs)
    if is_masking and result.value.kept is not None:
        own_elements = _own_infinities(result, call)
        if own_elements.any():
            return dataclasses.replace(result, mask=own_elements)
    if not _bad_inputs_matter(result, call, _cleaned(call)):
        return result
    source = _responsible_input(result, call, bad_inputs)
    source_array = _array_of(source)
    feeding = _elements_feeding(result, call, result.op.inputs.index(source))
    return result.passed_on_from(source, worst_elements(source_array, feeding))


def _own_infinities(result: BadResult, call: OpCall) -> np.ndarray:
    """Find the non-finite elements that the op's masks do not explain.

    Such an element can hide among the masked ones, and be the one that makes a whole row masked.
    """
    target = result.target
    bad = target.bad_in(_array_of(result.value))
    with_masks_alone = target.of(rerun(_levelled(call), "cpu"))
    return bad & ~target.bad_in(with_masks_alone)


def _elements_feeding(result: BadResult, call: OpCall, index: int) -> Mask:
    """Find the elements of an input that the harmful elements depend on: those to which they pass a gradient."""
    try:
        harmful = result.harmful_elements()
        weights = np.random.RandomState(0).uniform(0.5, 1.5, harmful.shape) * harmful
        probe = _cleaned(call).probing(result.target.index, Array(np.asarray(weights), "float64"))
        gradient = rerun(probe, "cpu").gradients[index]
    except (NotKept, CannotRerun):
        return None
    if gradient is None:
        return None
    return np.asarray(gradient.data != 0)


def backward_suspects(gradient: Value) -> list[Op]:
    """List the ops whose backward added to this gradient. Those that were given a non-finite gradient come first."""
    assert gradient.gradient_of is not None
    variable, run = gradient.gradient_of
    suspects = []
    for op in reversed(variable.consumers):
        has_contributed = op.needs_gradient[op.inputs.index(variable)] and op.upstream(run)
        if has_contributed and variable not in op.outputs and op.spec.attribute != intercept.GRAD:
            suspects.append(op)
    return sorted(suspects, key=lambda op: not non_finite_among(op.upstream(run).values()))


def examine_backward(op: Op, gradient: Value, mask: Mask) -> BadResult | None:
    """Step back from a non-finite gradient into one op. Return None if that op's share of the gradient is finite.

    Raise NotKept or CannotRerun if that cannot be found out.
    """
    assert gradient.gradient_of is not None
    variable, run = gradient.gradient_of
    result = BadResult(op, gradient, mask)
    if op.spec.attribute == intercept.PYLAYER and op.returned:
        returned = op.returned.get((variable, run))
        if returned is None or not returned.bad:
            return None
        return result.passed_on_from(returned, mask)

    bad_seeds = non_finite_among(op.upstream(run).values())
    if bad_seeds and mask is None and _surely_passes_on(op, gradient):
        return result.passed_on_from(_likeliest(bad_seeds))
    try:
        return _test_backward(result, bad_seeds)
    except (NotKept, CannotRerun):
        if not bad_seeds:
            raise
        return result.passed_on_from(_likeliest(bad_seeds))


def guess_backward(op: Op, gradient: Value, mask: Mask) -> BadResult:
    """Step back into an op that cannot run again. A non-finite input is a likelier cause than a fault of its own."""
    result = BadResult(op, gradient, mask)
    bad_inputs = [each for each in op.inputs if each.bad and not _is_like_a_mask(each)]
    if bad_inputs:
        return result.passed_on_from(_likeliest(bad_inputs))
    return result


def _test_backward(result: BadResult, bad_seeds: list[Value]) -> BadResult | None:
    """Run the op's backward again, first with finite gradients and then with finite inputs too."""
    op = result.op
    call = op.as_call(result.run)
    if not result.is_reproduced_by(call):
        return None

    bad_inputs = non_finite_among(op.inputs)
    if bad_seeds and _bad_inputs_matter(result, call, _with_seeds_changed(call, Array.cleaned)):
        source = _likeliest(bad_seeds)
    elif bad_inputs and _bad_inputs_matter(result, call, _cleaned(call)):
        source = _responsible_input(result, call, bad_inputs)
    else:
        return result

    harmful = None
    if source.shape == result.value.shape and op.name not in traits.DENSE and result.value.kept is not None:
        harmful = result.harmful_elements()
    return result.passed_on_from(source, worst_elements(_array_of(source), harmful))


def _surely_passes_on(op: Op, value: Value) -> bool:
    """Return whether to believe, with no test, that the op only passed a value on. On a small value a test is cheap."""
    if op.name in traits.PROPAGATORS:
        return True
    return not value.is_small and op.name not in traits.SELECTORS


def _bad_inputs_matter(result: BadResult, call: OpCall, cleaned: OpCall) -> bool:
    """Return whether the non-finite values that `call` has and `cleaned` lacks are a cause of the result.

    The op may fail without them too, as a sum of huge numbers does. They are still the cause if they are enough.
    """
    if not result.is_reproduced_by(cleaned):
        return True
    if not result.is_reproduced_by(_levelled(cleaned)):
        return result.is_reproduced_by(_levelled(call))
    # These ops fail at the very value that the test puts in, so it shows nothing for them.
    return result.op.name in traits.FAILS_AT_ONE_HALF


def _responsible_input(result: BadResult, call: OpCall, bad_inputs: list[Value]) -> Value:
    """Pick one of the non-finite inputs. Prefer those that make the op fail by themselves."""
    if len(bad_inputs) == 1:
        return bad_inputs[0]
    sufficient = []
    for value in bad_inputs:
        with_this_one_alone = _cleaned(call, except_index=result.op.inputs.index(value))
        if result.is_reproduced_by(with_this_one_alone):
            sufficient.append(value)
    if sufficient:
        return _likeliest(sufficient)
    return _likeliest(bad_inputs)


def _likeliest(values: list[Value]) -> Value:
    """Pick the non-finite value that is most likely to be the accident."""

    def unlikeliness(value: Value) -> tuple[bool, bool, bool, int]:
        cannot_be_followed = bool(value.source.opaque)
        is_only_infinite = not value.bad & NAN
        return cannot_be_followed, is_only_infinite, _is_like_a_mask(value), value.source.time

    return min(values, key=unlikeliness)


def _is_like_a_mask(value: Value) -> bool:
    """Return whether the value's infinities come from a constant, or are -Inf from outside the trace."""
    if value.bad & NAN:
        return False
    if value.producer is not None and value.producer.name == "full_like":  # it takes only the shape of its input
        return True
    first_op = value.source.producer
    if first_op is None:
        return value.bad == NEGINF
    return first_op.has_non_finite_attribute()


def _cleaned(call: OpCall, except_index: int | None = None) -> OpCall:
    """Return the call with harmless numbers in place of its non-finite ones."""
    return _with_arrays_changed(call, Array.cleaned, except_index)


def _levelled(call: OpCall) -> OpCall:
    """Return the call with harmless numbers in place of its finite ones."""
    return _with_arrays_changed(call, Array.levelled)


def _with_arrays_changed(call: OpCall, change: Callable[[Array], Array], except_index: int | None = None) -> OpCall:
    inputs = list(call.inputs)
    for index, array in enumerate(call.inputs):
        if array is not None and index != except_index:
            inputs[index] = change(array)
    return _with_seeds_changed(dataclasses.replace(call, inputs=inputs), change)


def _with_seeds_changed(call: OpCall, change: Callable[[Array], Array]) -> OpCall:
    seeds = {index: change(seed) for index, seed in call.seeds.items()}
    return dataclasses.replace(call, seeds=seeds)


def _array_of(value: Value) -> Array:
    array = value.array()
    if array is None:
        raise NotKept
    return array

"""One step back from a non-finite value: did this op make it, or only pass it on?"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Optional

import numpy as np

from ...core import traits
from ...core.arrays import Array
from ...core.calls import OpCall, Target
from ...framework import intercept
from ...replay.graph import NAN, NEGINF, NotKept, Op, Pass, Value, kinds_of
from ...replay.rerun import CannotRerun, rerun

Mask = Optional[np.ndarray]  # the elements that did the harm; None stands for all the non-finite ones


@dataclass
class BadResult:
    """`op` gave `result`. With a `source` it only passed that value on; without one it is where the trail ends."""

    op: Op
    result: Value
    mask: Mask
    source: Value | None = None
    source_mask: Mask = None

    @property
    def run(self) -> Pass | None:
        return self.result.gradient_of[1] if self.result.gradient_of else None

    @property
    def target(self) -> Target:
        if self.result.gradient_of:
            return Target(True, self.op.inputs.index(self.result.gradient_of[0]), self.mask)
        return Target(False, self.op.outputs.index(self.result), self.mask)

    @property
    def turns_inf_into_nan(self) -> bool:
        return self.source is not None and bool(self.result.bad & NAN) and not self.source.bad & NAN

    def harmful_elements(self) -> np.ndarray:
        return _array(self.result).bad() if self.mask is None else self.mask

    def to(self, source: Value, mask: Mask = None) -> BadResult:
        return dataclasses.replace(self, source=source, source_mask=mask)

    def gives_bad(self, call: OpCall) -> bool:
        target = self.target
        return bool(target.bad_in(target.of(rerun(call, self.op.device))).any())


def worst(array: Array, within: Mask = None) -> Mask:
    """Of the non-finite elements `within`, those most likely to be accidents: NaN, else +Inf, else -Inf."""
    bad = array.bad()
    candidates = bad
    if within is not None and within.shape == bad.shape and (bad & within).any():
        candidates = bad & within
    for kind in (np.isnan(array.data), array.data == np.inf):
        if (candidates & kind).any():
            candidates = candidates & kind
            break
    return None if np.array_equal(candidates, bad) else candidates


def _is_mask_like(value: Value) -> bool:
    """A mask is an infinity that comes from a constant, or -Inf from outside."""
    if value.bad & NAN:
        return False
    if value.producer is not None and value.producer.name == "full_like":  # it takes only the shape of its input
        return True
    maker = value.source.producer
    if maker is None:
        return value.bad == NEGINF
    return maker.has_non_finite_attribute()


def _likeliest(values: list[Value]) -> Value:
    return min(
        values,
        key=lambda value: (bool(value.source.opaque), not value.bad & NAN, _is_mask_like(value), value.source.time),
    )


def _surely_passes_on(op: Op, result: Value) -> bool:
    """Whether to believe without a test that the op only passed a value on. On a small result the test is cheap."""
    return op.name in traits.PROPAGATORS or not (result.is_small or op.name in traits.SELECTORS)


def _cleaned(call: OpCall, spare: int | None = None) -> OpCall:
    inputs = [array if array is None or index == spare else array.cleaned() for index, array in enumerate(call.inputs)]
    return dataclasses.replace(call, inputs=inputs, seeds={index: seed.cleaned() for index, seed in call.seeds.items()})


def _inputs_matter(hop: BadResult, call: OpCall, cleaned: OpCall) -> bool:
    """Whether the non-finite values that `cleaned` lacks are a cause of the result.

    The op may fail without them too, as a sum of huge numbers does. They are still the cause if they are enough.
    """
    if not hop.gives_bad(cleaned):
        return True
    if not hop.gives_bad(_levelled(cleaned)):
        return hop.gives_bad(_levelled(call))
    return hop.op.name in traits.FAILS_AT_ONE_HALF  # there the test shows nothing


def _levelled(call: OpCall) -> OpCall:
    inputs = [array and array.levelled() for array in call.inputs]
    return dataclasses.replace(
        call, inputs=inputs, seeds={index: seed.levelled() for index, seed in call.seeds.items()}
    )


def _guilty_input(hop: BadResult, call: OpCall, tainted: list[Value]) -> Value:
    if len(tainted) > 1:
        tainted = [value for value in tainted if hop.gives_bad(_cleaned(call, hop.op.inputs.index(value)))] or tainted
    return _likeliest(tainted)


def collective_hop(value: Value, mask: Mask) -> BadResult | None:
    """None if the value is from other ranks. Where each sent a non-finite one, each follows its own."""
    op = value.producer
    assert op is not None
    own = [each for each in op.sent or () if each.bad]
    others = op.bad_senders or {}
    if own and (kinds_of(own) & NAN or not any(kinds & NAN for kinds in others.values())):
        return BadResult(op, value, mask, _likeliest(own))
    return BadResult(op, value, mask) if op.bad_senders == {} else None


def forward_hop(value: Value, mask: Mask) -> BadResult:
    op = value.producer
    assert op is not None
    hop = BadResult(op, value, mask)
    inner = op.inner.get(value)
    if inner is not None and inner.bad:
        return hop.to(inner, mask)
    tainted = [source for source in op.inputs if source.bad]
    if not tainted:
        return hop
    likeliest = _likeliest(tainted)
    obvious = mask is None and likeliest.bad & NAN and len({source.source for source in tainted}) == 1
    if obvious and _surely_passes_on(op, value):
        return hop.to(likeliest)
    try:
        return _examine_forward(hop, tainted)
    except (NotKept, CannotRerun):
        return hop.to(likeliest, mask if likeliest.shape == value.shape else None)


def _examine_forward(hop: BadResult, tainted: list[Value]) -> BadResult:
    """Run the op again with its non-finite inputs replaced, to see whether they are what matters."""
    call = hop.op.as_call()
    if hop.result.kept is not None:
        hop.mask = worst(_array(hop.result), hop.mask)
        if hop.op.name in traits.MASK_CARRIERS and all(map(_is_mask_like, tainted)):
            # An infinity of the op's own can hide among the masked elements, and be what completes a masked row.
            target = hop.target
            own = target.bad_in(_array(hop.result)) & ~target.bad_in(target.of(rerun(_levelled(call), "cpu")))
            if own.any():
                return dataclasses.replace(hop, mask=own)
    if not _inputs_matter(hop, call, _cleaned(call)):
        return hop
    source = _guilty_input(hop, call, tainted)
    index = hop.op.inputs.index(source)
    return hop.to(source, worst(_array(source), _elements_feeding(hop, call, index)))


def _array(value: Value) -> Array:
    array = value.array()
    if array is None:
        raise NotKept
    return array


def _elements_feeding(hop: BadResult, call: OpCall, index: int) -> Mask:
    """Which elements of an input the harmful elements depend on: those to which they pass a gradient."""
    try:
        harmful = hop.harmful_elements()
        weights = np.random.RandomState(0).uniform(0.5, 1.5, harmful.shape) * harmful
        probe = _cleaned(call).probing(hop.target.index, Array(np.asarray(weights), "float64"))
        gradient = rerun(probe, "cpu").gradients[index]
    except (NotKept, CannotRerun):
        return None
    return None if gradient is None else np.asarray(gradient.data != 0)


def backward_suspects(gradient: Value) -> list[Op]:
    """The ops whose backward added to this gradient, those that were handed a non-finite one first."""
    assert gradient.gradient_of is not None
    value, run = gradient.gradient_of
    ops = [op for op in value.consumers if op.needs_gradient[op.inputs.index(value)] and op.upstream(run)]
    ops = [op for op in reversed(ops) if value not in op.outputs and op.spec.attribute != intercept.GRAD]
    return sorted(ops, key=lambda op: not any(seed.bad for seed in op.upstream(run).values()))


def backward_hop(op: Op, gradient: Value, mask: Mask) -> BadResult | None:
    """None if this op's share of the gradient is finite. Raises NotKept or CannotRerun if that cannot be told."""
    assert gradient.gradient_of is not None
    value, run = gradient.gradient_of
    hop = BadResult(op, gradient, mask)
    if op.spec.attribute == intercept.PYLAYER and op.returned:
        returned = op.returned.get((value, run))
        return hop.to(returned, mask) if returned is not None and returned.bad else None
    seeds = [seed for seed in op.upstream(run).values() if seed.bad]
    tainted = [source for source in op.inputs if source.bad]
    if seeds and mask is None and _surely_passes_on(op, gradient):
        return hop.to(_likeliest(seeds))
    try:
        return _examine_backward(hop, seeds, tainted)
    except (NotKept, CannotRerun):
        if not seeds:
            raise
        return hop.to(_likeliest(seeds))


def untested_backward_hop(op: Op, gradient: Value, mask: Mask) -> BadResult:
    """For an op that cannot run again. A non-finite input is a likelier cause than a fault of its own."""
    tainted = [source for source in op.inputs if source.bad and not _is_mask_like(source)]
    return BadResult(op, gradient, mask, _likeliest(tainted) if tainted else None)


def _examine_backward(hop: BadResult, seeds: list[Value], tainted: list[Value]) -> BadResult | None:
    call = hop.op.as_call(hop.run)
    if not hop.gives_bad(call):
        return None
    if seeds and _inputs_matter(hop, call, dataclasses.replace(call, seeds=_cleaned(call).seeds)):
        source = _likeliest(seeds)
    elif tainted and _inputs_matter(hop, call, _cleaned(call)):
        source = _guilty_input(hop, call, tainted)
    else:
        return hop
    harmful = None
    if source.shape == hop.result.shape and hop.op.name not in traits.DENSE and hop.result.kept is not None:
        harmful = hop.harmful_elements()
    return hop.to(source, worst(_array(source), harmful))

"""Walks back from a harmful value to the op, or the datum, that it descends from.

The first non-finite value in time is usually a mask, so the walk follows descent and never time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

import numpy as np

from ...core import traits
from ...core.api_calls import outermost
from ...core.arrays import FLOAT_TYPES
from ...framework import intercept
from ...messages import say
from ...replay.graph import NAN, NEGINF, POSINF, NotKept, Op, Value
from ...replay.rerun import CannotRerun
from .derivatives import Derivative, singular_derivative
from .propagation import (
    BadResult,
    Mask,
    backward_hop,
    backward_suspects,
    collective_hop,
    forward_hop,
    untested_backward_hop,
)


@dataclass
class Culprit:
    """An op (`hop` or `derivative`), a datum, another rank, or none, with the `reason` and `suspects` to test."""

    trail: list[BadResult]  # from the origin to the harm
    hop: BadResult | None = None
    derivative: Derivative | None = None
    datum: Value | None = None
    received: Value | None = None  # the result of a collective
    reason: str | None = None
    suspects: list[BadResult] = field(default_factory=list)
    is_intended: bool = False  # an infinity that the program wrote on purpose, and that is still one


def blame(sink: Value, mask: Mask, ops: list[Op], is_buffer: Callable[[Value], bool]) -> Culprit:
    trail: list[BadResult] = []
    value = sink
    while True:
        if value.gradient_of:
            seed = value.gradient_of[1].seeds.get(value.gradient_of[0])
            if seed is not None and seed.bad:
                value = seed
                continue
            found = _into_backward(value, mask, ops)
        elif value.producer and value.producer.sent is not None:
            found = collective_hop(value, mask) or Culprit(trail, received=value)
        elif value.producer:
            found = _out_of_branch(value, ops) or forward_hop(value, mask)
        else:
            found = _out_of_pylayer(value, trail) or _settle_leaf(value, trail, is_buffer(value))
        if isinstance(found, Culprit):
            found.trail = trail
            return found
        if found.op.doubt:
            return Culprit(trail, reason=found.op.doubt)
        if found.source is None:
            return _settle_op(found, trail)
        trail.insert(0, found)
        value, mask = found.source, found.source_mask


def _into_backward(gradient: Value, mask: Mask, ops: list[Op]) -> BadResult | Culprit:
    assert gradient.gradient_of is not None
    value, run = gradient.gradient_of
    suspects, untested = backward_suspects(gradient), []
    for op in suspects:
        try:
            hop = backward_hop(op, gradient, mask)
        except CannotRerun:
            untested.append(op)
            continue
        if hop:
            return hop
    if len(untested) == 1:
        return untested_backward_hop(untested[0], gradient, mask)

    since = min((seed.time for op in suspects for seed in op.upstream(run).values()), default=0)
    for op in reversed(run.hook_ops):
        for output in op.outputs:
            if output.bad and since < op.time < gradient.time:
                return forward_hop(output, None)
    # A paddle.grad with create_graph consumes values through nodes that no op stands for.
    for op in reversed(ops):
        if op.spec.attribute == intercept.GRAD and op.time > value.time and op.upstream(run):
            seeds = [seed for seed in op.upstream(run).values() if seed.bad]
            if seeds:
                return BadResult(op, gradient, mask, seeds[0])
            reason = say("unknown.derivative", op=op.at_site)
            return Culprit([], derivative=singular_derivative(op, value), reason=reason)
    may_be_a_sum = len(suspects) > 1 and not gradient.bad & NAN
    reason = say("unknown.sum_of_gradients" if may_be_a_sum else "unknown.no_backward_op")
    return Culprit([], reason=reason, suspects=[BadResult(op, gradient, mask) for op in suspects])


def _out_of_branch(value: Value, ops: list[Op]) -> BadResult | None:
    """Follow a NaN that a function of Paddle's returns because it has met a non-finite value, as `matrix_exp` does."""
    op = value.producer
    if op is None or op.inputs or op.is_called_directly or not value.bad & NAN:
        return None
    for earlier in reversed([each for each in ops if each.time < op.time]):
        if earlier.site != op.site or outermost(earlier.api_call) != outermost(op.api_call):
            break
        tainted = [each for each in [*earlier.outputs, *earlier.inputs] if each.bad]
        if tainted:
            return BadResult(op, value, None, tainted[0])
    return None


def _out_of_pylayer(leaf: Value, trail: list[BadResult]) -> BadResult | None:
    """A value that a PyLayer made without Paddle's ops, in NumPy say, is the PyLayer's own work."""
    hop = next((hop for hop in trail if hop.op is leaf.inside), None)
    if hop is None:
        return None
    del trail[: trail.index(hop) + 1]
    given = hop.op.inputs + (list(hop.op.upstream(hop.run).values()) if hop.run else [])
    tainted = [value for value in given if value.bad]
    return BadResult(hop.op, hop.result, hop.mask, tainted[0] if tainted else None)


def _settle_leaf(leaf: Value, trail: list[BadResult], is_buffer: bool) -> Culprit:
    if leaf.opaque:
        return Culprit(trail, reason=leaf.opaque)
    if not leaf.bad & NAN and (is_buffer or _used_as_mask(leaf, trail) or _is_only_stored(leaf, trail)):
        return _misuse_of_constant(trail) or Culprit(trail, datum=leaf, is_intended=True)
    return Culprit(trail, datum=leaf)


def _settle_op(hop: BadResult, trail: list[BadResult]) -> Culprit:
    op, result = hop.op, hop.result
    if hop.run is not None or (result.bad & NAN and op.computes_with_infinity):
        return Culprit(trail, hop)
    written = op.has_non_finite_attribute()
    # Outside the model and outside the graph, writing NaN into a tensor is making a batch. A bare infinity is a
    # constant of the formula, unless it is passed to the model.
    is_batch = written and not (op.in_model or op.in_backward or result.hooked)
    if not (result.bad & NAN or result.label or any(hop.result.label for hop in trail)):
        is_batch = is_batch and op.spec.is_in_place
    if is_batch and (result.bad & NAN or not _used_as_mask(result, trail)):
        return Culprit(trail, datum=result)
    converter = _converter(trail)
    if result.bad & NAN or not (written or _is_log_of_mask(op)):
        return Culprit(trail, hop, is_intended=converter is None and result.bad == NEGINF and _has_finite_mask(op))
    if op.name not in traits.MOVERS and not (converter and converter.op.name in traits.SOFTMAXES):
        return Culprit(trail, hop, is_intended=converter is None and (result.bad == NEGINF or _is_a_fill(op)))
    return _misuse_of_constant(trail) or Culprit(trail, hop, is_intended=True)


def is_written_on_purpose(value: Value) -> bool:
    """Whether a value's infinities begin in it, as a constant's or a mask's do."""
    op = value.producer
    if op is None:
        return not value.opaque and (value.label is None or value.bad == NEGINF)
    if op.has_non_finite_attribute():
        return True
    return value.bad == NEGINF and (_is_log_of_mask(op) or _has_finite_mask(op))


def _converter(trail: list[BadResult]) -> BadResult | None:
    return next((hop for hop in trail if hop.turns_inf_into_nan), None)


def _misuse_of_constant(trail: list[BadResult]) -> Culprit | None:
    """An infinity written on purpose is no cause. The culprit is the op that made NaN of it, or let it through."""
    converter = _converter(trail)
    if converter and converter.op.name not in traits.DENSE | traits.NORMS:
        return Culprit(trail, converter)
    user = next((hop for hop in trail if hop.op.name not in traits.MASK_CARRIERS and not hop.op.inner), None)
    if user is None and converter is None:
        return None
    return Culprit(trail, user or converter, is_intended=converter is None)


def _used_as_mask(value: Value, trail: list[BadResult]) -> bool:
    converter = _converter(trail)
    if converter and converter.op.name in traits.SOFTMAXES and converter.source and converter.source.bad == NEGINF:
        return True
    computing = next((hop.op.name for hop in trail if hop.op.name not in traits.MOVERS), None)
    if value.bad == POSINF:  # as on a table of distances
        return computing in ("add", "add_n", "subtract") and _finite_levels(value) == [0]
    if value.bad != NEGINF or computing not in (None, "add", "add_n", "maximum"):
        return False
    return len(_finite_levels(value)) <= 1


def _is_only_stored(leaf: Value, trail: list[BadResult]) -> bool:
    """A constant such as `to_tensor([inf])`, which nothing computes with: a running minimum is being reset."""
    is_argument = leaf.label or any(hop.result.label for hop in trail)
    return not is_argument and all(hop.op.name in traits.MOVERS for hop in trail) and len(_finite_levels(leaf)) <= 1


def _is_log_of_mask(op: Op) -> bool:
    return op.name == "log" and _finite_levels(op.inputs[0]) == [0, 1]


def _has_finite_mask(op: Op) -> bool:
    """Logits that are masked with `finfo.min` overflow under a temperature, and are masked all the same."""
    limits = [(value.peak, FLOAT_TYPES[value.dtype][1]) for value in op.inputs if value.dtype in FLOAT_TYPES]
    return op.name in traits.ARITHMETIC and any(peak >= 0.999 * limit for peak, limit in limits)


def _is_a_fill(op: Op) -> bool:
    """As `ones * inf` and `zeros + inf` are."""
    return all(_finite_levels(value) in ([0], [1]) for value in op.inputs)


def _finite_levels(value: Value) -> list[float]:
    try:
        array = value.array()
    except NotKept:
        array = None
    if array is None:
        return [np.nan, np.nan]
    return np.unique(array.data[~array.bad()])[:3].tolist()

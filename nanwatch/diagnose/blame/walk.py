"""Walks back from a harmful value to the op, or the datum, that it came from.

The earliest non-finite value of a step is usually a mask. So the walk follows what each value was computed from, and
never the order in time.
"""

from __future__ import annotations

import dataclasses

from ...capture.registry import Registry
from ...core.arrays import Array
from ...framework import intercept
from ...messages import say
from ...replay.graph import NAN, Op, Value
from ...replay.rerun import CannotRerun
from ..ancestry import are_from_same_call
from .culprit import Culprit
from .derivatives import singular_derivative
from .infinities import culprit_at_leaf, culprit_at_op
from .propagation import (
    BadResult,
    Mask,
    backward_suspects,
    examine_backward,
    examine_collective,
    examine_forward,
    guess_backward,
    non_finite_among,
    worst_elements,
)


def blame(harmed: Value, new_elements: Mask, ops: list[Op], registry: Registry) -> Culprit:
    """Find what made a value non-finite. If it had infinities before, `new_elements` marks the ones to explain."""
    value = harmed
    mask = None
    if value.kept is not None:
        mask = worst_elements(value.array() or Array.empty(), new_elements)

    trail: list[BadResult] = []
    while True:
        value = _bad_seed_behind(value)
        found = _step_back(value, mask, ops, trail, registry)
        if isinstance(found, Culprit):
            return dataclasses.replace(found, trail=trail)
        if found.op.doubt:
            return Culprit(trail, reason=found.op.doubt)
        if found.source is None:
            return culprit_at_op(found, trail)
        trail.insert(0, found)
        value = found.source
        mask = found.source_mask


def _bad_seed_behind(value: Value) -> Value:
    """If the value is a gradient that backward was started with, return what was passed in. Else return the value."""
    while value.gradient_of is not None:
        variable, run = value.gradient_of
        seed = run.seeds.get(variable)
        if seed is None or not seed.bad:
            break
        value = seed
    return value


def _step_back(
    value: Value, mask: Mask, ops: list[Op], trail: list[BadResult], registry: Registry
) -> BadResult | Culprit:
    """Find the op that gave the value, or end the walk with a culprit."""
    if value.gradient_of is not None:
        return _step_into_backward(value, mask, ops)

    if value.producer is None:
        result = _step_out_of_pylayer(value, trail)
        if result is not None:
            return result
        slot = registry.slot_of(value.original)
        return culprit_at_leaf(value, trail, is_buffer=slot is not None and slot.is_buffer)

    if value.producer.sent is not None:
        result = examine_collective(value, mask)
        if result is not None:
            return result
        return Culprit(trail, received=value)

    result = _step_out_of_branch(value, ops)
    if result is not None:
        return result
    return examine_forward(value, mask)


def _step_into_backward(gradient: Value, mask: Mask, ops: list[Op]) -> BadResult | Culprit:
    """Find the op, the hook or the `paddle.grad` that gave a non-finite gradient."""
    suspects = backward_suspects(gradient)
    untested = []
    for op in suspects:
        try:
            result = examine_backward(op, gradient, mask)
        except CannotRerun:
            untested.append(op)
            continue
        if result is not None:
            return result
    if len(untested) == 1:
        return guess_backward(untested[0], gradient, mask)

    from_hook = _bad_output_of_hook(gradient, suspects)
    if from_hook is not None:
        return examine_forward(from_hook, None)

    in_grad_call = _step_into_grad_call(gradient, mask, ops)
    if in_grad_call is not None:
        return in_grad_call

    if len(suspects) > 1 and not gradient.bad & NAN:
        reason = say("unknown.sum_of_gradients")
    else:
        reason = say("unknown.no_backward_op")
    return Culprit([], reason=reason, suspects=[BadResult(op, gradient, mask) for op in suspects])


def _bad_output_of_hook(gradient: Value, suspects: list[Op]) -> Value | None:
    """Find the last non-finite value that a gradient hook computed while this gradient was being made."""
    assert gradient.gradient_of is not None
    _, run = gradient.gradient_of
    seed_times: list[int] = []
    for op in suspects:
        seed_times.extend(seed.time for seed in op.upstream(run).values())
    start = min(seed_times, default=0)
    for op in reversed(run.hook_ops):
        bad_outputs = non_finite_among(op.outputs)
        if bad_outputs and start < op.time < gradient.time:
            return bad_outputs[0]
    return None


def _step_into_grad_call(gradient: Value, mask: Mask, ops: list[Op]) -> BadResult | Culprit | None:
    """Look into a `paddle.grad` with `create_graph`, which uses values through nodes that no traced op stands for."""
    assert gradient.gradient_of is not None
    variable, run = gradient.gradient_of
    for op in reversed(ops):
        if op.spec.attribute != intercept.GRAD or op.time <= variable.time or not op.upstream(run):
            continue
        bad_seeds = non_finite_among(op.upstream(run).values())
        if bad_seeds:
            return BadResult(op, gradient, mask, bad_seeds[0])
        reason = say("unknown.derivative", op=op.at_site)
        return Culprit([], derivative=singular_derivative(op, variable), reason=reason)
    return None


def _step_out_of_branch(value: Value, ops: list[Op]) -> BadResult | None:
    """Follow a NaN that a function of Paddle's returns because it has met a non-finite value, as `matrix_exp` does."""
    op = value.producer
    if op is None or op.inputs or op.is_called_directly or not value.bad & NAN:
        return None
    earlier_ops = [each for each in ops if each.time < op.time]
    for earlier in reversed(earlier_ops):
        if not are_from_same_call(earlier, op):
            break
        bad_values = non_finite_among([*earlier.outputs, *earlier.inputs])
        if bad_values:
            return BadResult(op, value, None, bad_values[0])
    return None


def _step_out_of_pylayer(leaf: Value, trail: list[BadResult]) -> BadResult | None:
    """Go back to the PyLayer that made a leaf without Paddle's ops, in NumPy for example.

    The leaf is then the PyLayer's own work, so the part of `trail` that lies inside the PyLayer is removed.
    """
    indices = [index for index, result in enumerate(trail) if result.op is leaf.inside]
    if not indices:
        return None
    pylayer = trail[indices[0]]
    del trail[: indices[0] + 1]

    given = list(pylayer.op.inputs)
    if pylayer.run is not None:
        given.extend(pylayer.op.upstream(pylayer.run).values())
    result = BadResult(pylayer.op, pylayer.value, pylayer.mask)
    bad_values = non_finite_among(given)
    if bad_values:
        return result.passed_on_from(bad_values[0])
    return result

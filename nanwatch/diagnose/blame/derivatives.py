"""Finds the op behind a fault in a second or higher derivative.

`paddle.grad` with `create_graph` builds nodes that no traced op stands for. So each op that it went through is
differentiated again by itself, on its real inputs.
"""

from __future__ import annotations

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.calls import OpCall, Target
from ...replay.graph import Op, Value
from ...replay.rerun import CannotRerun, rerun
from ..ancestry import ancestor_ops

_SECONDS_ALLOWED = 5.0
_HIGHEST_ORDER = 4


class Derivative(NamedTuple):
    """An op whose derivative of order `call.order` is not finite at its inputs."""

    op: Op
    call: OpCall
    target: Target
    result: Array


def singular_derivative(grad_op: Op, value: Value) -> Derivative | None:
    """Find the op that gave `value` a non-finite gradient when the results of a `paddle.grad` were differentiated."""
    ancestors = list(ancestor_ops(grad_op.inputs))
    passes = [op.own_pass for op in [grad_op, *ancestors] if op.own_pass is not None]
    candidates = []
    for op in ancestors:
        was_differentiated = any(op.upstream(run) for run in passes)
        if was_differentiated and not op.spec.is_composite:
            candidates.append(op)
    # The ops that take or give the value are the most likely ones, so they come first.
    candidates.sort(key=lambda op: value not in op.inputs + op.outputs)

    deadline = time.monotonic() + _SECONDS_ALLOWED
    highest_order = min(len(passes) + 1, _HIGHEST_ORDER)
    for order in range(2, highest_order + 1):
        for op in candidates:
            if time.monotonic() >= deadline:
                return None
            derivative = _non_finite_derivative(op, order)
            if derivative is not None:
                return derivative
    return None


def _non_finite_derivative(op: Op, order: int) -> Derivative | None:
    """Differentiate one op with finite inputs `order` times, and return the derivative if it is not finite."""
    if any(value.bad for value in op.inputs) or not op.outputs:
        return None
    output = op.outputs[0]
    weights = np.random.RandomState(0).uniform(0.5, 1.5, output.shape)
    seed = Array(np.asarray(weights), "float64").astype(output.dtype)
    call = dataclasses.replace(op.as_call(), seeds={0: seed}, order=order)
    try:
        gradients = rerun(call, op.device).gradients
    except CannotRerun:
        return None
    for index, gradient in enumerate(gradients):
        if gradient is not None and gradient.bad().any():
            return Derivative(op, call, Target(backward=True, index=index), gradient)
    return None

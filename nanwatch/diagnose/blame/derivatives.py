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
from .cpu_comparison import ancestor_ops

_SECONDS = 5.0


class Derivative(NamedTuple):
    """An op whose derivative of `call.order` is not finite at its inputs."""

    op: Op
    call: OpCall
    target: Target
    result: Array


def singular_derivative(grad: Op, value: Value) -> Derivative | None:
    """Differentiating the results of the `grad` call gave `value` a non-finite gradient."""
    behind = list(ancestor_ops(grad.inputs))
    passes = [op.own_pass for op in [grad, *behind] if op.own_pass]
    candidates = [op for op in behind if not op.spec.is_composite and any(op.upstream(run) for run in passes)]
    candidates.sort(key=lambda op: value not in op.inputs + op.outputs)
    deadline = time.monotonic() + _SECONDS
    for order in range(2, min(len(passes), 3) + 2):
        for op in candidates:
            found = _differentiate(op, order) if time.monotonic() < deadline else None
            if found:
                return found
    return None


def _differentiate(op: Op, order: int) -> Derivative | None:
    if any(value.bad for value in op.inputs) or not op.outputs:
        return None
    weights = np.random.RandomState(0).uniform(0.5, 1.5, op.outputs[0].shape)
    seed = Array(np.asarray(weights), "float64").astype(op.outputs[0].dtype)
    call = dataclasses.replace(op.as_call(), seeds={0: seed}, order=order)
    try:
        gradients = rerun(call, op.device).gradients
    except CannotRerun:
        return None
    for index, gradient in enumerate(gradients):
        if gradient is not None and gradient.bad().any():
            return Derivative(op, call, Target(True, index), gradient)
    return None

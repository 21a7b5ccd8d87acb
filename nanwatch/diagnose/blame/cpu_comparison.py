"""Compares the results of traced ops on their device with their results on the CPU.

A kernel that returns stale memory seldom gives a non-finite value twice, but its result is always wrong.
"""

from __future__ import annotations

import time
from typing import Iterable

from ...core import traits
from ...core.calls import Target
from ...replay.graph import NotKept, Op, Pass
from ...replay.rerun import CannotRerun, rerun, rerun_as_reference
from ..verdict import is_far
from .propagation import BadResult


def first_wrong_result(ops: Iterable[Op], seconds: float, run: Pass | None = None) -> BadResult | None:
    """Find the first op whose result is far from the CPU's. With `run`, compare the gradients of that pass too."""
    deadline = time.monotonic() + seconds
    for op in ops:
        if time.monotonic() > deadline:
            break
        if op.device == "cpu" or op.spec.random or op.name in traits.UNINITIALISED:
            continue
        try:
            result = _wrong_result(op, run)
        except (NotKept, CannotRerun):
            continue
        if result is not None:
            return result
    return None


def _wrong_result(op: Op, run: Pass | None) -> BadResult | None:
    """Run one op on both devices, and return its first output or gradient that differs."""
    call = op.as_call(run)
    on_cpu = rerun_as_reference(call)
    on_device = rerun(call, op.device)

    compared = []
    if op.outputs:
        compared.append((Target(backward=False, index=0), op.outputs[0]))
    for index, value in enumerate(op.inputs):
        if run is not None and run in value.gradients:
            compared.append((Target(backward=True, index=index), value.gradients[run]))

    for target, value in compared:
        if is_far(target.of(on_device), target.of(on_cpu)):
            return BadResult(op, value, None)
    return None

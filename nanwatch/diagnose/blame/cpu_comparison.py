"""Compares traced ops with the CPU. A kernel that returns stale memory is seldom non-finite twice, but always wrong."""

from __future__ import annotations

import time
from typing import Iterable, Iterator

from ...core import traits
from ...core.calls import Target
from ...replay.graph import NotKept, Op, Pass, Value
from ...replay.rerun import CannotRerun, rerun
from ..verdict import is_far
from .propagation import BadResult


def ancestor_ops(values: Iterable[Value]) -> Iterator[Op]:
    """The ops that these values descend from, nearest first."""
    queue = list(values)
    seen = set()
    for value in queue:
        op = value.producer
        if op is not None and op not in seen:
            seen.add(op)
            queue += op.inputs + list(op.inner.values())
            yield op


def first_wrong(ops: Iterable[Op], seconds: float, run: Pass | None = None) -> BadResult | None:
    """The first of these ops whose result on its device is far from the CPU's; in `run`, its gradients too."""
    deadline = time.monotonic() + seconds
    for op in ops:
        if time.monotonic() > deadline:
            break
        if op.device == "cpu" or op.spec.random or op.name in traits.UNINITIALISED:
            continue
        try:
            hop = _wrong_result(op, run)
        except (NotKept, CannotRerun):
            continue
        if hop:
            return hop
    return None


def _wrong_result(op: Op, run: Pass | None) -> BadResult | None:
    call = op.as_call(run)
    on_cpu, on_device = rerun(call, "cpu"), rerun(call, op.device)
    results = [(Target(False, 0), op.outputs[0])] if op.outputs else []
    results += [
        (Target(True, i), value.gradients[run]) for i, value in enumerate(op.inputs) if run and run in value.gradients
    ]
    for target, value in results:
        if is_far(target.of(on_device), target.of(on_cpu)):
            return BadResult(op, value, None)
    return None

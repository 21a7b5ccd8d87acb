"""Lists the ops that traced values were computed from."""

from __future__ import annotations

from typing import Iterable, Iterator

from ..core.api_calls import outermost
from ..replay.graph import Op, Value


def ancestor_ops(values: Iterable[Value]) -> Iterator[Op]:
    """Yield the ops that these values were computed from, nearest first."""
    queue = list(values)
    seen = set()
    for value in queue:
        op = value.producer
        if op is None or op in seen:
            continue
        seen.add(op)
        queue.extend(op.inputs)
        queue.extend(op.inner.values())
        yield op


def ancestor_values(values: list[Value]) -> list[Value]:
    """List these values and all that they were computed from, nearest first and each only once."""
    ancestors = list(values)
    for op in ancestor_ops(values):
        ancestors.extend(op.inputs)
    return list(dict.fromkeys(ancestors))


def are_from_same_call(op: Op, other: Op) -> bool:
    """Return whether two ops ran inside the same public function of Paddle's, called on the same line."""
    return op.site == other.site and outermost(op.api_call) == outermost(other.api_call)

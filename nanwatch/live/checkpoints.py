"""Keeps `paddle.save` from writing a poisoned state."""

from __future__ import annotations

import os
from typing import Any, Iterator, Sequence

import numpy as np

from ..arrays import Array, count_bad, from_bfloat16, summarise
from ..diagnose.describe import kind_of, locate
from ..diagnose.incident import Diagnosis
from ..fault import Fault
from ..framework import tensors
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from ..sites import Site
from .inventory import Item
from .subject import Alarm, Subject

_MAX_DEPTH = 6


def _entries(node: Any, key: Any = None, depth: int = _MAX_DEPTH) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, (Tensor, np.ndarray)):
        yield key, node
    elif depth and isinstance(node, (dict, list, tuple)):
        for inner, item in node.items() if isinstance(node, dict) else ((None, item) for item in node):
            yield from _entries(item, inner, depth - 1)


def watched_state(content: Any, subjects: Sequence[Subject]) -> list[tuple[Subject, Item, str, Any]]:
    """The parts of `content` that are a watched model's or its optimizer's state, or copies of it such as an EMA.

    Anything else is the user's own business: predictions and metrics may hold NaN.
    """
    found = []
    for subject in subjects:
        items = [item for item in subject.inventory.parameters + subject.inventory.state if item.fetch() is not None]
        by_identity = {id(item.fetch()): item for item in items}
        by_name = {item.name: item for item in items}
        by_paddle_name = {item.fetch().name: item for item in items if not item.is_buffer}
        for key, value in _entries(content):
            item = by_identity.get(id(value)) or by_name.get(key)
            if item and list(value.shape) == list(item.fetch().shape):
                found.append((subject, item, item.name, value))
            elif isinstance(key, str):
                owners = (
                    by_paddle_name.get(key[:end]) for end in range(len(key), 0, -1) if key[end : end + 1] in ("_", "")
                )
                owner = next(filter(None, owners), None)
                found += [(subject, owner, key, value)] if owner else []
    return found


def _on_host(value: Any) -> Array:
    if isinstance(value, Tensor):
        return tensors.to_host(value)
    return Array(from_bfloat16(value), "bfloat16") if value.dtype == np.uint16 else Array(value, value.dtype.name)


def poisoned(state: list[tuple[Subject, Item, str, Any]], target: Any, site: Site | None) -> Alarm | None:
    on_device = [entry for entry in state if isinstance(entry[3], Tensor)]
    flagged = [on_device[slot] for slot in sorted(scan_now([entry[3] for entry in on_device]).bad)] if on_device else []
    for subject, item, name, value in flagged + [entry for entry in state if not isinstance(entry[3], Tensor)]:
        array = _on_host(value)
        nan, posinf, neginf = count_bad(array.data) if array.is_float else (0, 0, 0)
        usual = subject.tolerated.get(name, (0, 0, 0))
        if nan or ((name in subject.known_bad or not item.is_buffer) and (posinf > usual[1] or neginf > usual[2])):
            fault = Fault(subject.watch.step, "parameter", subject=name, output=summarise(array, name), verdict="data")
            locate(fault, site, item.layer)
            fault.kind, fault.harm = kind_of(fault.output), f"paddle.save to {path_of(target) or 'a stream'}"
            return Alarm(subject, Diagnosis(fault), "save")
    return None


def path_of(target: Any) -> str | None:
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, (str, os.PathLike)) else None

"""Which samples some elements of a value belong to, and what the batch knows of them."""

from __future__ import annotations

import numbers
import weakref
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ..capture.tape import ExternalArray, ExternalTensor, TapedTensor, tensor_of
from ..core import traits
from ..fault import Sample
from ..framework import tensors
from ..framework.tensors import Tensor
from ..replay.graph import Op, Value
from ..replay.tracer import bound_arguments
from .experiments import Experiments, can_rerun, is_float
from .incident import Incident
from .step_inputs import InputKind, StepInputs

_MAX_SAMPLES, _MAX_LABELS, _MAX_LABEL_LENGTH = 64, 8, 300
_MAX_HOPS, _DEPTH = 24, 4


class Rows(NamedTuple):
    """Positions along the first axis of the model's input, and of what that was cut from, if that was traced."""

    positions: list[int]
    start: Value | None = None
    in_start: Sequence[int] = ()


def rows_of(
    experiments: Experiments, roles: StepInputs, value: Value, mask: np.ndarray, is_datum: bool = False
) -> Rows | None:
    """None if the elements belong to no sample in particular: to a table, or to all of them."""
    if not roles[value] & InputKind.BATCH and not is_datum:
        return None
    for _ in range(_MAX_HOPS):
        if _has_samples(roles, value) or value.producer is None or not can_rerun(value.producer):
            break
        supports = experiments.supports(value, mask) if is_float(value) else {}
        source = next((each for each in supports if roles[each] & InputKind.BATCH), None)
        if source is None:
            return None
        value, mask = source, supports[source]
    if not _has_samples(roles, value):
        return _in_cut(experiments, roles, value, mask) if value.producer is None else None
    positions = _marked(mask)
    if not positions or (len(positions) == roles.batch_size != 1 and not is_datum):
        return None
    return Rows(positions, *_in_start(experiments, roles, positions))


def _has_samples(roles: StepInputs, value: Value) -> bool:
    return value.shape[:1] == [roles.batch_size]


def _marked(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)).tolist() if mask.ndim and mask.size else []


def _in_cut(experiments: Experiments, roles: StepInputs, start: Value, mask: np.ndarray) -> Rows | None:
    """The rows are known in a tensor that the batch was cut from."""
    size = roles.batch_size or 0
    cut_from, rows = _in_start(experiments, roles, list(range(min(size, 1024))))
    if cut_from is None or cut_from.shape[:1] != start.shape[:1]:
        return None
    marked = set(_marked(mask))
    positions = [position for position, row in enumerate(rows) if row in marked]
    return Rows(positions, cut_from, [rows[position] for position in positions]) if positions else None


def _in_start(experiments: Experiments, roles: StepInputs, positions: list[int]) -> tuple[Value | None, list[int]]:
    """Follows a model's argument back through the ops that cut and reorder it, by running them on row numbers."""
    value = next(
        (each for each in roles.arguments if _has_samples(roles, each) and roles[each] & InputKind.BATCH), None
    )
    cuts: list[tuple[Op, Value]] = []
    while value is not None and value.producer is not None:
        op = value.producer
        if op.name in traits.ELEMENTWISE:
            value = next(
                (each for each in op.inputs if each.shape[:1] == value.shape[:1] and roles[each] & InputKind.BATCH),
                None,
            )
        elif op.name in traits.MOVERS | traits.PICKERS and op.inputs and op.name not in ("concat", "stack"):
            cuts.insert(0, (op, value))
            value = op.inputs[0]
        else:
            return None, []
    if value is None or not value.shape:
        return None, []
    rows = np.arange(value.shape[0])
    for op, result in cuts:
        later = experiments.rows_after(op, result, rows)
        if later is None:
            return None, []
        rows = later
    return value, rows[positions].tolist()


def samples_at(rows: Rows, roles: StepInputs, incident: Incident) -> list[Sample]:
    """A data set that is one tensor gives the index itself. A loader knows it of the batch that it handed out."""
    start, loaded = rows.start, roles.loaded
    original = None if start is None else start.original
    is_loaded = loaded is not None and loaded.holds_any({id(original)})
    is_cut = start is not None and start.shape[0] != roles.batch_size
    if loaded is not None and is_loaded and start is not None:
        positions, size = list(rows.in_start), start.shape[0]
        is_indexed = loaded.indices is not None and len(loaded.indices) == size
        indices = [loaded.indices[position] if is_indexed and loaded.indices else None for position in positions]
        containers: list[object] = [loaded.content]
    else:
        positions, size = rows.positions, roles.batch_size or 0
        is_data_set = is_cut and incident.run_history.updates > 0 and not incident.run_history.is_new(original)
        indices = list(rows.in_start) if is_data_set else [None] * len(positions)
        containers = [_first_arguments(incident)]
        containers += incident.containers_holding(original) if rows.in_start == positions and not is_cut else []
    columns: dict[str, Any] = {}
    for container in containers:
        for key, column in _columns(container, "", size, _DEPTH):
            columns.setdefault(key, column)
    return [
        Sample(
            position,
            int(index) if isinstance(index, numbers.Integral) else None,
            {key: _label(column[position]) for key, column in list(columns.items())[:_MAX_LABELS]},
        )
        for position, index in list(zip(positions, indices))[:_MAX_SAMPLES]
    ]


def _first_arguments(incident: Incident) -> dict[str, Any]:
    for entry in incident.replayed:
        layer = entry.layer and entry.layer()
        if layer is not None:
            return bound_arguments(layer, *entry.arguments)
    return {}


def _label(item: Any) -> str | int:
    if isinstance(item, numbers.Integral):
        return int(item)
    return (item.decode(errors="replace") if isinstance(item, bytes) else str(item))[-_MAX_LABEL_LENGTH:]


def _columns(node: Any, key: str, size: int, depth: int) -> Iterator[tuple[str, Any]]:
    """The parts of a batch that hold one string or one whole number for each sample."""
    if isinstance(node, (ExternalTensor, TapedTensor)):
        node = tensor_of(node)
    elif isinstance(node, weakref.ref):
        node = node()
    elif isinstance(node, ExternalArray):
        node = node.as_it_was()
    if isinstance(node, Tensor):
        if list(node.shape) in ([size], [size, 1]) and tensors.name_of_dtype(node.dtype).startswith(("int", "uint")):
            yield key, tensors.to_host(node).data.ravel()
    elif isinstance(node, np.ndarray):
        if node.shape in ((size,), (size, 1)) and node.dtype.kind in "iuUS":
            yield key, node.ravel()
    elif isinstance(node, (list, tuple)) and len(node) == size and all(isinstance(each, (str, bytes)) for each in node):
        yield key, node
    elif isinstance(node, (list, tuple, dict)) and depth and len(node) <= _MAX_SAMPLES:
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _columns(item, str(name) if isinstance(node, dict) else f"{key}[{name}]", size, depth - 1)

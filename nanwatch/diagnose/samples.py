"""Finds which samples some elements of a value belong to, and what the batch knows about those samples."""

from __future__ import annotations

import numbers
import weakref
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from ..capture.tape import Entry, ExternalArray, ExternalTensor, TapedTensor, tensor_of
from ..core import traits
from ..fault import Sample
from ..framework import loaders, tensors
from ..framework.tensors import Tensor
from ..replay.graph import Op, Value
from ..replay.tracer import bound_arguments
from .experiments import Experiments, can_rerun, is_float
from .incident import Incident
from .step_inputs import InputKind, StepInputs
from .variables import container_holding

_MAX_SAMPLES = 64
_MAX_LABELS = 8
_MAX_LABEL_LENGTH = 300
_MAX_OPS_FOLLOWED = 24
_MAX_ROWS_FOLLOWED = 1024
_MAX_CONTAINER_DEPTH = 4
_MAX_CONTAINER_LENGTH = 64


class Rows(NamedTuple):
    """Some samples, as positions along the first axis."""

    positions: list[int]  # in the model's input
    start: Value | None = None  # the tensor that the model's input was cut from, if that was traced
    in_start: Sequence[int] = ()  # the positions in that tensor


def rows_of(
    experiments: Experiments, step_inputs: StepInputs, value: Value, mask: np.ndarray, is_datum: bool = False
) -> Rows | None:
    """Find the samples that the masked elements belong to. Return None if they are a table's, or in every sample."""
    if not step_inputs.depends_on(value, InputKind.BATCH) and not is_datum:
        return None
    for _ in range(_MAX_OPS_FOLLOWED):
        if step_inputs.has_batch_length(value) or value.producer is None or not can_rerun(value.producer):
            break
        if not is_float(value):
            return None
        supports = experiments.supports(value, mask)
        source = _first_from_batch(supports, step_inputs)
        if source is None:
            return None
        value = source
        mask = supports[source]

    if not step_inputs.has_batch_length(value):
        if value.producer is not None:
            return None
        return _rows_cut_from(value, mask, experiments, step_inputs)

    positions = _marked_rows(mask)
    is_every_sample = len(positions) == step_inputs.batch_size and len(positions) > 1
    if not positions or (is_every_sample and not is_datum):
        return None
    start, in_start = _rows_before_cuts(positions, experiments, step_inputs)
    return Rows(positions, start, in_start)


def _first_from_batch(values: Iterable[Value], step_inputs: StepInputs) -> Value | None:
    for value in values:
        if step_inputs.depends_on(value, InputKind.BATCH):
            return value
    return None


def _marked_rows(mask: np.ndarray) -> list[int]:
    if not mask.ndim or not mask.size:
        return []
    is_marked = mask.reshape(len(mask), -1).any(axis=1)
    return np.flatnonzero(is_marked).tolist()


def _rows_cut_from(whole: Value, mask: np.ndarray, experiments: Experiments, step_inputs: StepInputs) -> Rows | None:
    """Find the samples when the masked elements are in a larger tensor that the batch was cut from."""
    count = min(step_inputs.batch_size or 0, _MAX_ROWS_FOLLOWED)
    start, rows = _rows_before_cuts(list(range(count)), experiments, step_inputs)
    if start is None or start.shape[:1] != whole.shape[:1]:
        return None
    marked = set(_marked_rows(mask))
    positions = [position for position, row in enumerate(rows) if row in marked]
    if not positions:
        return None
    return Rows(positions, start, [rows[position] for position in positions])


def _rows_before_cuts(
    positions: list[int], experiments: Experiments, step_inputs: StepInputs
) -> tuple[Value | None, list[int]]:
    """Find the tensor that the model's input was cut from, and where these positions were in it.

    The ops that cut and reorder it are run again on row numbers.
    """
    arguments = [each for each in step_inputs.arguments if step_inputs.has_batch_length(each)]
    value = _first_from_batch(arguments, step_inputs)
    cuts: list[tuple[Op, Value]] = []
    while value is not None and value.producer is not None:
        op = value.producer
        if op.name in traits.ELEMENTWISE:
            of_same_length = [each for each in op.inputs if each.shape[:1] == value.shape[:1]]
            value = _first_from_batch(of_same_length, step_inputs)
        elif op.name in traits.MOVERS | traits.PICKERS and op.inputs and op.name not in ("concat", "stack"):
            cuts.insert(0, (op, value))
            value = op.inputs[0]
        else:
            return None, []
    if value is None or not value.shape:
        return None, []

    rows = np.arange(value.shape[0])
    for op, result in cuts:
        later_rows = experiments.rows_after(op, result, rows)
        if later_rows is None:
            return None, []
        rows = later_rows
    return value, rows[positions].tolist()


def samples_at(rows: Rows, step_inputs: StepInputs, incident: Incident, entries: Sequence[Entry]) -> list[Sample]:
    """Describe the samples at these rows, each with its index in the data set and its labels where they are known."""
    start = rows.start
    loaded = step_inputs.loaded
    if start is not None and loaded is not None and loaded.holds_any({id(start.original)}):
        return _samples_from_loader(list(rows.in_start), start.shape[0], loaded)

    tensor = None
    is_cut = False
    if start is not None:
        tensor = start.original
        is_cut = not step_inputs.has_batch_length(start)

    # In a data set that is one tensor, a sample's row is its index.
    indices: Sequence[int | None] = [None] * len(rows.positions)
    if is_cut and incident.run_history.updates > 0 and not incident.run_history.is_new(tensor):
        indices = rows.in_start

    containers: list[object] = [_arguments_of_first_call(entries)]
    if tensor is not None and not is_cut and rows.in_start == rows.positions:
        containers.append(container_holding(tensor, incident.frames))
    return _make_samples(rows.positions, indices, containers, step_inputs.batch_size or 0)


def _samples_from_loader(positions: list[int], size: int, loaded: loaders.Batch) -> list[Sample]:
    """Describe samples of a batch that a loader gave. The loader knows which indices it drew."""
    indices: list[Any] = [None] * len(positions)
    if loaded.indices and len(loaded.indices) == size:
        indices = [loaded.indices[position] for position in positions]
    return _make_samples(positions, indices, [loaded.content], size)


def _make_samples(positions: list[int], indices: Sequence[Any], containers: list[object], size: int) -> list[Sample]:
    """Build the samples. Their labels are whatever the containers hold for each of the `size` samples."""
    columns: dict[str, Any] = {}
    for container in containers:
        for key, column in _label_columns(container, "", size, _MAX_CONTAINER_DEPTH):
            columns.setdefault(key, column)
    keys = list(columns)[:_MAX_LABELS]

    samples = []
    for position, index in zip(positions[:_MAX_SAMPLES], indices):
        whole_index = None
        if isinstance(index, numbers.Integral):
            whole_index = int(index)
        labels = {key: _as_label(columns[key][position]) for key in keys}
        samples.append(Sample(position, whole_index, labels))
    return samples


def _arguments_of_first_call(entries: Sequence[Entry]) -> dict[str, Any]:
    for entry in entries:
        if entry.layer is None:
            continue
        layer = entry.layer()
        if layer is not None:
            return bound_arguments(layer, *entry.arguments)
    return {}


def _as_label(element: Any) -> str | int:
    """Return a whole number, or a string. Of a long one keep the end, which tells paths apart."""
    if isinstance(element, numbers.Integral):
        return int(element)
    if isinstance(element, bytes):
        text = element.decode(errors="replace")
    else:
        text = str(element)
    return text[-_MAX_LABEL_LENGTH:]


def _label_columns(node: Any, key: str, size: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the parts of a batch that hold one string or one whole number for each sample, each with its name."""
    node = _dereferenced(node)
    column = _as_column(node, size)
    if column is not None:
        yield key, column
        return
    if not isinstance(node, (list, tuple, dict)) or depth == 0 or len(node) > _MAX_CONTAINER_LENGTH:
        return
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _label_columns(child, str(name), size, depth - 1)
    else:
        for index, child in enumerate(node):
            yield from _label_columns(child, f"{key}[{index}]", size, depth - 1)


def _dereferenced(node: Any) -> Any:
    """Return the tensor or array that the tape or a loader has a reference to. Return anything else as it is."""
    if isinstance(node, (ExternalTensor, TapedTensor)):
        return tensor_of(node)
    if isinstance(node, weakref.ref):
        return node()
    if isinstance(node, ExternalArray):
        return node.as_it_was()
    return node


def _as_column(node: Any, size: int) -> Any:
    """Return a flat sequence if the node holds one string or one whole number for each sample, and else None."""
    column_shapes = ([size], [size, 1])
    if isinstance(node, Tensor):
        if list(node.shape) in column_shapes and tensors.name_of_dtype(node.dtype).startswith(("int", "uint")):
            return tensors.to_host(node).data.ravel()
    elif isinstance(node, np.ndarray):
        if list(node.shape) in column_shapes and node.dtype.kind in "iuUS":  # integers and strings
            return node.ravel()
    elif isinstance(node, (list, tuple)) and len(node) == size and all(isinstance(each, (str, bytes)) for each in node):
        return node
    return None

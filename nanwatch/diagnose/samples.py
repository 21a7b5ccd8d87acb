"""Finds which samples some elements of a value belong to, and what the batch knows about those samples."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from ..capture.tape import Entry
from ..core import traits
from ..fault import Sample
from ..framework import loaders
from ..replay.graph import Op, Value
from ..replay.tracer import bound_arguments
from .experiments import Experiments, can_rerun, is_float
from .incident import Incident
from .sample_labels import naming_columns
from .sample_names import with_records
from .step_inputs import InputKind, StepInputs
from .variables import container_holding

_MAX_SAMPLES = 64
_MAX_OPS_FOLLOWED = 24
_MAX_ROWS_FOLLOWED = 1024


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
    return rows_at(positions, value, experiments, step_inputs)


def rows_at(positions: list[int], value: Value, experiments: Experiments, step_inputs: StepInputs) -> Rows:
    """Describe the samples at these positions of a value that is as long as the batch."""
    start, in_start = _rows_before_cuts(positions, experiments, step_inputs)
    if start is None and _is_from_loader(value, step_inputs):
        return Rows(positions, value, positions)
    return Rows(positions, start, in_start)


def _is_from_loader(value: Value, step_inputs: StepInputs) -> bool:
    return step_inputs.loaded is not None and step_inputs.loaded.holds_any({id(value.original)})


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
    if start is not None and loaded is not None and _is_from_loader(start, step_inputs):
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
    samples = _make_samples(positions, [None] * len(positions), [loaded.content], size)
    if not loaded.indices or len(loaded.indices) != size:
        return samples
    return with_records(samples, loaded)


def _make_samples(
    positions: list[int], indices: Sequence[int | None], containers: list[object], size: int
) -> list[Sample]:
    """Build the samples, with the labels that the containers hold for each of the `size` samples."""
    columns = naming_columns(containers, size)
    samples = []
    for position, index in zip(positions[:_MAX_SAMPLES], indices):
        labels = {key: column[position] for key, column in columns.items()}
        samples.append(Sample(position, index, labels))
    return samples


def _arguments_of_first_call(entries: Sequence[Entry]) -> dict[str, Any]:
    for entry in entries:
        if entry.layer is None:
            continue
        layer = entry.layer()
        if layer is not None:
            return bound_arguments(layer, *entry.arguments)
    return {}

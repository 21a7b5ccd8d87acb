"""Compares a recording with the reference, and finds the ops that start a difference or make it larger."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Iterator

from ..doctor.installation import environment
from ..errors import NoSuchDevice
from ..framework import tensors
from ..report.console import progress
from .data import ComparedOp, LayerError
from .measurement import NOTICEABLE, Measurement, OpComparer
from .origin import write_origin
from .recording import Recording, load_recording
from .reference import FLOAT64
from .result import Comparison

_HALF_TYPES = ("float16", "bfloat16")

# An amplifier is an op that makes the difference in its inputs, or else a gradient, at least so many times larger.
_MIN_GAIN = 50.0
_MIN_GRADIENT_GAIN = 1000.0


def checked_reference(against: str) -> str:
    """Return the full name of the reference. Raise NoSuchDevice if it is a device that does not exist here."""
    if against == FLOAT64:
        return against
    if against in _HALF_TYPES:
        raise NoSuchDevice(
            f"{against} is not a device. To see what {against} does to a model, use"
            f' nanwatch.audit(model, *inputs, dtype="{against}"), or `nanwatch run --audit {against} train.py`'
        )
    return tensors.checked_device(against)


def compare_file(path: str, against: str, out_dir: str | None) -> Iterator[Comparison]:
    """Yield the comparison of a saved recording. `nanwatch compare` runs this in its worker."""
    recording = load_recording(Path(path))
    yield analyse(recording, checked_reference(against), out_dir)


def analyse(recording: Recording, against: str, out_dir: str | None = None) -> Comparison:
    """Compare each op of a recording with the reference. If one is wrong, write its bundle under `out_dir`."""
    measurements = _measure_all(recording, against)
    rows = [measurement.row for measurement in measurements]
    result = Comparison(
        device=recording.device,
        against=against,
        ops=rows,
        origins=[row for row in rows if row.cause],
        amplifiers=_amplifiers(rows),
        layers=_layer_errors(rows),
        environment=_environment_differences(recording, against),
    )
    main_origin = result.origin  # one of `origins`
    for row, worst_result in measurements:
        if row is main_origin and worst_result is not None:
            return dataclasses.replace(result, path=write_origin(row, worst_result, recording, out_dir))
    return result


def _measure_all(recording: Recording, against: str) -> list[Measurement]:
    """Compare the forward of every op, and then the backward of each that has one."""
    work = [(op, "forward") for op in recording.ops]
    work += [(op, "backward") for op in reversed(recording.ops) if any(op.gradients)]
    comparer = OpComparer(recording.device, against)
    return [comparer.compare(op, backward=phase == "backward") for op, phase in progress(work, "Comparing")]


def _amplifiers(rows: list[ComparedOp]) -> list[ComparedOp]:
    """List the ops that make a small difference large, with one row for each place in the code.

    Huge gradients are the weaker explanation, so they are listed only if no op enlarges a difference.
    """
    amplifiers = _rows_with_high_gain(rows)
    if not amplifiers:
        amplifiers = _rows_with_huge_gradients(rows)
    by_place: dict[tuple, ComparedOp] = {}
    for row in amplifiers:
        by_place.setdefault((row.op, row.layer, row.file, row.line), row)
    return list(by_place.values())


def _rows_with_high_gain(rows: list[ComparedOp]) -> list[ComparedOp]:
    """List the ops that enlarge the difference in their inputs: those of forward first, and the strongest first.

    A large gain in backward mostly repeats a difference that forward has already made.
    """
    strong = [row for row in rows if row.gain >= _MIN_GAIN]
    return sorted(strong, key=lambda row: (row.phase != "forward", -row.gain))


def _rows_with_huge_gradients(rows: list[ComparedOp]) -> list[ComparedOp]:
    """List the ops that make gradients huge before the last noticeable difference, strongest first.

    Even if forward is the same on both sides, the ordinary rounding of a huge gradient is a large absolute difference.
    """
    end = 0
    for index, row in enumerate(rows):
        if row.absolute > NOTICEABLE:
            end = index + 1
    strong = [row for row in rows[:end] if row.swell >= _MIN_GRADIENT_GAIN]
    return sorted(strong, key=lambda row: -row.swell)


def _layer_errors(rows: list[ComparedOp]) -> list[LayerError]:
    """Return the largest differences of each layer, in the order in which the layers first ran."""
    rows_by_layer: dict[str | None, list[ComparedOp]] = {}
    for row in rows:
        rows_by_layer.setdefault(row.layer, []).append(row)
    return [_layer_error(layer, layer_rows) for layer, layer_rows in rows_by_layer.items()]


def _layer_error(layer: str | None, rows: list[ComparedOp]) -> LayerError:
    forward = [row for row in rows if row.phase == "forward"]
    backward = [row for row in rows if row.phase != "forward"]
    return LayerError(
        layer,
        absolute=_largest([row.absolute for row in forward]),
        relative=_largest([row.relative for row in forward]),
        gradient_absolute=_largest([row.absolute for row in backward]),
        gradient_relative=_largest([row.relative for row in backward]),
    )


def _largest(errors: list[float]) -> float:
    """Return the largest error, or 0 if there is none. A NaN has no size, and is passed over."""
    return max([0.0, *errors])


def _environment_differences(recording: Recording, against: str) -> dict[str, list[str | None]]:
    """Map each fact that differs between the recording's machine and this one to `[recorded, here]`."""
    if against == FLOAT64:
        here = environment("cpu")
    else:
        here = environment(against)
    recorded = recording.environment
    differences = {}
    for name in sorted({*here, *recorded}):
        if recorded.get(name) != here.get(name):
            differences[name] = [recorded.get(name), here.get(name)]
    return differences

"""Writes the sentences and the table rows of a comparison. The console and the page share them."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..report.wording import layer_name, short_path
from .data import ComparedOp, ComparisonData, LayerError

LAYER_COLUMNS = ("layer", "output abs", "output rel", "gradient abs", "gradient rel")

_MAX_OPS_SHOWN = 5  # of each kind: origins, amplifiers and skipped ops


class Point(NamedTuple):
    """Holds one sentence of the report, and the line of code that it is about."""

    text: str
    location: str | None = None


def headline(result: ComparisonData) -> str:
    sides = f"{result.device} against {result.against}"
    if result.origin is not None:
        return f"{sides}: the difference starts at {_describe(result.origin)}"
    if any(op.skipped is None for op in result.ops):
        return f"{sides}: all is rounding, no kernel is broken"
    return f"{sides}: no op could be compared"


def points(result: ComparisonData) -> list[Point]:
    """Return the body of the report: the origins, the amplifiers, and the ops that were not compared."""
    main_origin = result.origin
    origins = sorted(result.origins, key=lambda op: op is not main_origin)
    found = [_origin_point(op) for op in origins[:_MAX_OPS_SHOWN]]
    if len(origins) > _MAX_OPS_SHOWN:
        found.append(Point(f"... and {len(origins) - _MAX_OPS_SHOWN} more such ops."))

    for op in result.amplifiers[:_MAX_OPS_SHOWN]:
        found.append(_amplifier_point(op))

    skipped = sorted({f"{op.op} ({op.skipped})" for op in result.ops if op.skipped})
    if skipped:
        found.append(Point(f"Not compared: {'; '.join(skipped[:_MAX_OPS_SHOWN])}."))
    return found


def _origin_point(op: ComparedOp) -> Point:
    error = f"has an error of {op.made:.2g} where rounding allows {op.allowed:.2g}"
    if op.cause == "tf32":
        cause = "which matches TF32"
    else:
        cause = "so the kernel is wrong"
    return Point(f"Origin: {_describe(op)} {error}, {cause}.", _location(op))


def _amplifier_point(op: ComparedOp) -> Point:
    if op.swell > op.gain and not op.inherited:
        effect = f"makes gradients {op.swell:.2g} times larger, and their rounding errors too"
    else:
        after = f"{op.absolute:.2g} ({op.relative:.2g} of its largest value)"
        effect = f"turns a difference of {op.inherited:.2g} into {after}"
    return Point(f"Amplifier: {_describe(op)} {effect}.", _location(op))


def _describe(op: ComparedOp) -> str:
    """Name an op with its pass and its layer."""
    if op.phase == "backward":
        return f"{op.op} (backward) {layer_name(op.layer)}"
    return f"{op.op} {layer_name(op.layer)}"


def _location(op: ComparedOp) -> str | None:
    """Return the file and line of an op, followed by the code on that line."""
    if not op.file:
        return None
    place = f"{short_path(op.file)}:{op.line}"
    if not op.source:
        return place
    return f"{place}   {op.source}".rstrip()


def next_step(result: ComparisonData) -> str:
    """Return the advice that follows "Next:"."""
    if result.origin is None:
        if not result.amplifiers:
            return "no action is needed: these differences are normal."
        steep = result.amplifiers[0].op
        return f"nothing is broken. To reduce the difference, avoid inputs at which {steep} has a steep slope."
    if result.origin.cause == "tf32":
        return "set NVIDIA_TF32_OVERRIDE=0 before Python starts, to compute in full float32."
    advice = f"run nanwatch doctor on the machine with {result.device}"
    if result.path:
        script = short_path(os.path.join(result.path, "repro.py"))
        advice += f"; send {script} with a bug report"
    return f"{advice}."


def layer_rows(result: ComparisonData, limit: int | None = None) -> list[tuple[str, ...]]:
    """Return a row of LAYER_COLUMNS for each layer, in order. With a `limit`, keep the layers that differ the most."""
    worst_first = sorted(result.layers, key=lambda layer: -max(layer.relative, layer.gradient_relative))
    chosen_ids = {id(layer) for layer in worst_first[:limit]}
    return [_layer_row(layer) for layer in result.layers if id(layer) in chosen_ids]


def _layer_row(layer: LayerError) -> tuple[str, ...]:
    if layer.layer is None:
        name = "(outside)"
    elif layer.layer == "":
        name = "(model)"
    else:
        name = layer.layer
    errors = (layer.absolute, layer.relative, layer.gradient_absolute, layer.gradient_relative)
    cells = [f"{error:.2g}" for error in errors]
    return (name, *cells)


def environment_columns(result: ComparisonData) -> tuple[str, ...]:
    return ("differs", result.device, "here")


def environment_rows(result: ComparisonData) -> list[tuple[str, ...]]:
    """Return a row for each fact that differs between the two machines."""
    rows = []
    for name, values in result.environment.items():
        cells = [value or "-" for value in values]
        rows.append((name, *cells))
    return rows

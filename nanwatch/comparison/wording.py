"""The sentences of a comparison, shared by the console and the page."""

from __future__ import annotations

import os

from ..report.wording import layer_name, short_path
from .data import ComparedOp, ComparisonData

_SHOWN = 5


def describe(op: ComparedOp) -> str:
    return f"{op.op}{' (backward)' * (op.phase == 'backward')} {layer_name(op.layer)}"


def location(op: ComparedOp) -> str | None:
    return f"{short_path(op.file)}:{op.line}   {op.source or ''}".rstrip() if op.file else None


def headline(result: ComparisonData) -> str:
    sides = f"{result.device} against {result.against}"
    if result.origin is None:
        judged = sum(op.skipped is None for op in result.ops)
        return f"{sides}: all is rounding, no kernel is broken" if judged else f"{sides}: no op could be compared"
    return f"{sides}: the difference starts at {describe(result.origin)}"


def sections(result: ComparisonData) -> list[tuple[str, str | None]]:
    """Each point, with its line of code."""
    points = []
    origins = sorted(result.origins, key=lambda op: op is not result.origin)
    for op in origins[:_SHOWN]:
        errs = f"errs by {op.made:.2g} where rounding allows {op.allowed:.2g}"
        cause = "as TF32 does" if op.cause == "tf32" else "so the kernel is wrong"
        points.append(
            (
                f"Origin: {describe(op)} {errs}, {cause}.",
                location(op),
            )
        )
    points += [(f"... and {len(origins) - _SHOWN} more such ops.", None)] if len(origins) > _SHOWN else []
    for op in result.amplifiers[:_SHOWN]:
        text = (
            f"turns a difference of {op.inherited:.2g} into {op.absolute:.2g} ({op.relative:.2g} of its largest value)"
        )
        if op.swell > op.gain and not op.inherited:
            text = f"makes gradients {op.swell:.2g} times larger, and their rounding with them"
        points.append((f"Amplifier: {describe(op)} {text}.", location(op)))
    unjudged = sorted({f"{op.op} ({op.skipped})" for op in result.ops if op.skipped})
    return points + ([(f"Not judged: {'; '.join(unjudged[:_SHOWN])}.", None)] if unjudged else [])


def next_step(result: ComparisonData) -> str:
    if result.origin is None:
        if not result.amplifiers:
            return "nothing: these differences are normal."
        steep = result.amplifiers[0].op
        return f"nothing is broken. To shrink the difference, keep the input of {steep} away from where it is steep."
    if result.origin.cause == "tf32":
        return "set NVIDIA_TF32_OVERRIDE=0 before Python starts, to compute in full float32."
    repro = f"; send {short_path(os.path.join(result.path, 'repro.py'))} with a bug report" if result.path else ""
    return f"run nanwatch doctor on the machine with {result.device}{repro}."


LAYER_COLUMNS = ("layer", "output abs", "output rel", "gradient abs", "gradient rel")


def layer_rows(result: ComparisonData, most: int | None = None) -> list[tuple[str, ...]]:
    """With `most`, the layers that differ the most, still in order."""
    chosen = sorted(result.layers, key=lambda layer: -max(layer.relative, layer.gradient_relative))[:most]
    ids = set(map(id, chosen))
    return [
        (
            "(outside)" if layer.layer is None else layer.layer or "(model)",
            *(
                f"{error:.2g}"
                for error in (layer.absolute, layer.relative, layer.gradient_absolute, layer.gradient_relative)
            ),
        )
        for layer in result.layers
        if id(layer) in ids
    ]


def environment_rows(result: ComparisonData) -> list[tuple[str, ...]]:
    return [(name, *(value or "-" for value in values)) for name, values in result.environment.items()]

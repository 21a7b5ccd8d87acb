"""Writes the sentences and the table rows of an audit. The console and the page share them."""

from __future__ import annotations

import math

from ..comparison.wording import Point
from ..report.wording import short_path
from .data import GIVEN, LARGEST, MASK, RANGE, AuditData, LayerRange, Overflow

LAYER_COLUMNS = ("layer", "peak", "headroom", "gradient peak")

_LARGE_ERROR = 0.05
_FIRST_LOSS_SCALE = 2.0**16  # that of `paddle.amp.GradScaler`


def headline(result: AuditData) -> str:
    mode = result.dtype
    if result.dtype != "float32":
        mode = f"{result.dtype} at {result.level}"
    if result.is_safe:
        return f"{mode}: nothing overflows or becomes non-finite in {_batches(result)}"
    first = result.overflows[0]
    verb = "becomes non-finite"
    if first.kind == RANGE:
        verb = "overflows"
    elif first.kind == GIVEN:
        verb = "reads a non-finite value"
    text = f"{mode}: {_describe(first)} {verb}"
    if len(result.overflows) > 1:
        text += f" (the first of {len(result.overflows)} ops)"
    return text


def _batches(result: AuditData) -> str:
    if result.batches == 1:
        return "this batch"
    return f"these {result.batches} batches"


def points(result: AuditData, limit: int | None = None) -> list[Point]:
    """Return a sentence for each overflow, with its line of code."""
    found = [Point(_sentence(each, result.dtype), _location(each)) for each in result.overflows[:limit]]
    if len(found) < len(result.overflows):
        found.append(Point(f"... and {len(result.overflows) - len(found)} more."))
    return found


def _sentence(overflow: Overflow, dtype: str) -> str:
    value = "Inf"
    if math.isnan(overflow.peak):
        value = "NaN"
    if overflow.kind == RANGE:
        what = f"reaches {_number(overflow.peak)}, and {dtype} ends at {_number(LARGEST[dtype])}"
    elif overflow.kind == MASK and "softmax" in overflow.op:
        what = "gets a row that an infinite mask leaves without a result"
    elif overflow.kind == MASK:
        what = f"makes {value} from an infinite mask"
    elif overflow.kind == GIVEN:
        what = f"reads an input, a weight or a constant that holds {value}"
    else:
        what = f"makes {value}"
    text = f"{_describe(overflow)} {what}."
    if overflow.in_float32 and dtype != "float32":
        text += " This happens in float32 too."
    if overflow.swallowed_by:
        text += f" Later, {overflow.swallowed_by} makes the value finite again, which hides it."
    return text


def _describe(overflow: Overflow) -> str:
    op = overflow.op
    if overflow.phase == "backward":
        op += " (backward)"
    if overflow.layer is None:
        return f"{op} outside the model"
    if not overflow.layer:
        return f"{op} in the model"
    return f"{op} in layer {overflow.layer}"


def _location(overflow: Overflow) -> str | None:
    if not overflow.file:
        return None
    return f"{short_path(overflow.file)}:{overflow.line}   {overflow.source or ''}".rstrip()


def _number(value: float) -> str:
    if 1000 <= value < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def summary(result: AuditData) -> list[str]:
    """Return the sentences on the outputs, the loss scale and the limits of the audit."""
    lines = []
    if result.dtype != "float32" and result.error is not None:
        if math.isfinite(result.error):
            lines.append(f"The outputs differ from float32's by {result.error:.2g} of their largest value.")
        else:
            lines.append("The outputs hold NaN or Inf where those of float32 are finite.")
    if result.dtype == "float16" and result.max_loss_scale is not None:
        power = round(math.log2(result.max_loss_scale))
        lines.append(f"The largest loss scale at which no gradient overflows is 2**{power}.")
    lines += result.notes
    if result.batches == 1:
        lines.append("One batch is no bound: other data, and later weights, can give larger values.")
    else:
        lines.append("A few batches are no bound: other data, and later weights, can give larger values.")
    return lines


def next_step(result: AuditData) -> str:
    """Return the advice that follows "Next:"."""
    if result.keep_float32 or result.custom_black_list:
        return _advice_on_fix(result)
    if any(not each.in_float32 for each in result.overflows):
        return "the search found no layers and no black list that fix this. Compute the ops above in float32."
    if result.overflows:
        return "fix the first op above. It needs no mixed precision to go wrong."
    if result.dtype != "float32" and result.error is not None and result.error > _LARGE_ERROR:
        return "check your metric in half precision: nothing overflows, but the outputs move a lot."
    scale = result.max_loss_scale
    if result.dtype == "float16" and scale is not None and scale < _FIRST_LOSS_SCALE:
        return f"give GradScaler an init_loss_scaling of at most {scale:g}, and audit more batches."
    return "audit more batches, and a later checkpoint."


def _advice_on_fix(result: AuditData) -> str:
    black_list = f"custom_black_list={result.custom_black_list!r}"
    if len(result.keep_float32) == 1:
        advice = f"keep layer {result.keep_float32[0]} in float32, with the code below."
    elif result.keep_float32:
        advice = f"keep {len(result.keep_float32)} layers in float32, with the code below."
    else:
        advice = f"give auto_cast {black_list}."
    if result.fixed_error is not None:
        advice += f" In emulation, the error of the outputs was then {result.fixed_error:.2g}."
    if result.keep_float32 and result.custom_black_list:
        advice += f" {black_list} works too, but applies to every layer."
    if any(each.in_float32 for each in result.overflows):
        advice += " What happens in float32 too needs its own fix."
    return advice


def ranges_shown(result: AuditData) -> list[LayerRange]:
    """List the layers that have values of the audited type."""
    return [each for each in result.layers if each.dtype == result.dtype and each.peak > 0]


def layer_rows(result: AuditData, limit: int | None = None) -> list[tuple[str, ...]]:
    """Return a row of LAYER_COLUMNS for each layer, in order. With a `limit`, keep those with the least headroom."""
    ranges = ranges_shown(result)
    chosen = {id(each) for each in sorted(ranges, key=lambda each: each.headroom)[:limit]}
    return [_layer_row(each) for each in ranges if id(each) in chosen]


def _layer_row(each: LayerRange) -> tuple[str, ...]:
    gradient = "-"
    if each.gradient_peak:
        gradient = _number(each.gradient_peak)
    return (layer_label(each.layer), _number(each.peak), _number(each.headroom), gradient)


def layer_label(layer: str | None) -> str:
    if layer is None:
        return "(outside)"
    if not layer:
        return "(model)"
    return layer

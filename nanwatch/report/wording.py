"""The sentences of a fault report, shared by the console, the page and the exception."""

from __future__ import annotations

import os
import re
import shlex

from .. import opnames
from ..fault import Fault, TensorSummary

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_DOMAINS = {
    "log": "its input must be above 0: clip it, as in x.clip(min=1e-12)",
    "log1p": "its input must be above -1: clip it, or remove placeholder values",
    "sqrt": "its input must not be negative: clip it at 0",
    "rsqrt": "its input must be above 0: add an epsilon",
    "divide": "its denominator must not be 0: add an epsilon, or clip it",
    "reciprocal": "its input must not be 0: add an epsilon",
    "pow": "a negative base needs a whole exponent, and 0 a positive one: clip the base",
    "acos": "its input must lie in [-1, 1]: clip it",
    "atanh": "its input must lie inside (-1, 1): clip it",
    "softmax": "every row needs one entry that is not masked: unmask one, or mask with a large finite number",
    "mean": "the mean of no elements is NaN: test for an empty selection first",
    "exp": "its input is too large for any type: clip it before the exp, not after",
    "multiply": "0 times Inf is NaN: select with paddle.where, or mask with a large finite number",
}
_DIVERGING = "training is diverging: lower the learning rate or clip the gradients."
_SAME_DOMAIN = {"log2": "log", "log10": "log", "asin": "acos", "elementwise_pow": "pow", "log_softmax": "softmax"}


def inert(text: object) -> str:
    """User text with its control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), str(text))


def layer_name(layer: str | None) -> str:
    return "outside the model" if layer is None else f"in {layer or 'the model'}"


def headline(fault: Fault, ranks: bool = False) -> str:
    position = ", ".join(f"{name} {number}" for name, number in fault.position.items())
    when = (
        f"step {fault.step}"
        + (f" ({position})" if position else "")
        + (f", rank {fault.rank}" if ranks or fault.rank else "")
    )
    if fault.phase == "input":
        samples = fault.output.samples if fault.output and len(fault.output.shape) else []
        which = f", sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples))}" if samples else ""
        return f"{fault.kind} in the input, {when}: {fault.subject or 'a tensor made outside Paddle ops'}{which}"
    if fault.phase == "parameter":
        return f"{fault.kind} in the model's state, {when}: {fault.subject}"
    if fault.phase == "optimizer":
        return f"{fault.kind} from the update, {when}: {fault.subject}"
    if fault.op is None:
        return f"{fault.kind} in {fault.phase}, {when}: op unknown" + (
            f", {layer_name(fault.layer)}" if fault.layer is not None else ""
        )
    return f"{fault.kind} in {fault.phase}, {when}: {fault.op} {layer_name(fault.layer)}"


def short_path(path: str) -> str:
    try:
        relative = os.path.relpath(path)
    except (OSError, ValueError):
        return path
    return path if relative.startswith("..") else relative


def location(fault: Fault) -> str | None:
    return f"{short_path(fault.file)}:{fault.line}   {fault.source or ''}".rstrip() if fault.file else None


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


COLUMNS = ("", "shape", "dtype", "min", "max", "abs min", "NaN", "+Inf", "-Inf", "")


def range_rows(fault: Fault) -> list[tuple[str, ...]]:
    def row(role: str, tensor: TensorSummary) -> tuple[str, ...]:
        remark = f"first at {tensor.first_bad}" if tensor.first_bad else tensor.name if role != "value" else ""
        values = (number(tensor.min), number(tensor.max), number(tensor.abs_min))
        return (
            role,
            str(tensor.shape),
            tensor.dtype,
            *values,
            str(tensor.nan),
            str(tensor.posinf),
            str(tensor.neginf),
            remark,
        )

    rows = [row("input", tensor) for tensor in fault.inputs] + [row("grad in", tensor) for tensor in fault.upstream]
    if fault.output:
        rows.append(row("value" if not fault.op else "grad out" if fault.upstream else "output", fault.output))
    return rows


def reruns(fault: Fault) -> str | None:
    return "Same inputs:  " + "   ".join(f"{run.where} {run.outcome}" for run in fault.reruns) if fault.reruns else None


def verdict(fault: Fault) -> str:
    alone = " The run was on the CPU, so no second device was involved." if fault.device == "cpu" else ""
    if fault.verdict == "device":
        return f"Device-specific: this op is wrong on {fault.device} and right on the CPU. Your inputs are fine."
    if fault.verdict == "precision":
        return "Precision: the result overflows its type on the CPU too, and is finite in a wider one." + alone
    if fault.verdict == "math":
        return "Math: the op has no finite result for these inputs, in any type." + alone
    if fault.verdict == "data":
        return f"Data: no op made this value. It came in with the {'batch' if fault.phase == 'input' else 'weights'}."
    if fault.verdict == "transient":
        return f"Transient: run again on the same inputs, the op is right everywhere, on {fault.device} too." + alone
    return f"Unknown: {fault.reason or 'the op could not be run again'}."


def next_step(fault: Fault) -> str:
    bundle = shlex.quote(short_path(fault.path)) if fault.path else None
    if fault.verdict == "device":
        repro = (
            f"; send {short_path(os.path.join(fault.path, 'repro.py'))} with a bug report"
            if fault.path and fault.has_repro
            else ""
        )
        return f"run nanwatch doctor{repro}."
    if fault.phase == "input":
        return "clean that sample in the data pipeline, or replace the value with paddle.where before any arithmetic."
    if fault.phase == "parameter":
        return "load an earlier checkpoint; nanwatch scan FOLDER finds the newest clean one."
    if fault.phase == "optimizer":
        return "mend the optimizer's settings or clip the gradients, then resume from a clean checkpoint."
    if fault.verdict == "transient":
        return "look for failing hardware or a race: run nanwatch doctor, and check the device's error counters."
    if fault.op is None:
        return 'run again with level="op", which records every op as it happens.'
    if fault.verdict == "unknown":
        return f"compare the ranges above with what {fault.op} accepts" + (
            f"; the details are in {bundle}." if bundle else "."
        )
    return _for_precision(fault) if fault.verdict == "precision" else _for_math(fault)


def _for_precision(fault: Fault) -> str:
    tensors = [*fault.inputs, *([fault.output] if fault.output else [])]
    if fault.amp and fault.op != "cast":
        names = ", ".join(f'"{name}"' for name in opnames.AMP_NAMES.get(fault.op or "", [fault.op]))
        return f"keep {fault.op} in float32, with auto_cast(custom_black_list={{{names}}}), or use bfloat16."
    if any(tensor.dtype == "float16" for tensor in tensors):
        return f"keep {fault.op} in float32 or use bfloat16: float16 ends at 65504."
    if fault.lead_up:
        return _DIVERGING
    return f"the inputs of {fault.op} are too large: normalise or clip them, or use a form of it that cannot overflow."


def _for_math(fault: Fault) -> str:
    op = fault.op or ""
    if op == "exp" and fault.lead_up:
        return _DIVERGING
    if fault.upstream:
        return f"the slope of {op} is not finite here: move its input off that point. Masking its output is too late."
    domain = _DOMAINS.get(_SAME_DOMAIN.get(op, op))
    return (
        f"mend the call of {op}; {domain}."
        if domain
        else f"keep the inputs of {op} inside its domain: see the ranges above."
    )


def details(fault: Fault) -> list[str]:
    lines = [f"It reached {fault.harm}."] if fault.harm else []
    lines += fault.notes + [f"Installation: {finding}" for finding in fault.findings]
    lines += [f"Lead-up: {line}." for line in fault.lead_up]
    lines += [fault.state] if fault.state else []
    if fault.last_checkpoint:
        lines.append(f"Last checkpoint saved clean: {short_path(fault.last_checkpoint)}")
    return lines


def message(fault: Fault, ranks: bool = False) -> str:
    """Enough to act on by itself, for logs that keep only the exception."""
    ranges = "; ".join(
        f"{tensor.dtype}{tensor.shape} in [{number(tensor.min)}, {number(tensor.max)}]" for tensor in fault.inputs[:3]
    )
    lines = [headline(fault, ranks), location(fault), ranges and f"Inputs: {ranges}", verdict(fault)]
    lines += [*(fault.notes if fault.op is None else ()), fault.state, f"Next: {next_step(fault)}"]
    lines.append(fault.path and f"Report: {short_path(fault.path)}")
    return "\n  ".join(inert(line) for line in lines if line)

"""The sentences of a fault report, shared by the console, the page and the exception."""

from __future__ import annotations

import os
import re
from typing import Mapping

from ..core.sites import Site
from ..fault import Fault, Sample, TensorSummary
from ..messages import localised, say, say_if_known

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SAMPLES_IN_HEADLINE, _SAMPLES_SHOWN = 8, 3


def inert(text: object) -> str:
    """User text with its control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), str(text))


def printable(text: object) -> str:
    """As a reader gets it, in a terminal or on a page."""
    return inert(localised(text))


def layer_name(layer: str | None) -> str:
    if layer is None:
        return say("place.outside")
    return say("place.layer", layer=layer) if layer else say("place.model")


def when(step: int, position: Mapping[str, int], is_training: bool = True) -> str:
    parts = [] if is_training else [say("when.evaluation")]
    parts += [say_if_known(f"position.{name}", f"{name} {number}", number=number) for name, number in position.items()]
    return say("when.position", step=step, parts=parts) if parts else say("when", step=step)


def _when(fault: Fault, ranks: bool) -> str:
    moment = when(fault.step, fault.position, fault.training)
    return say("when.rank", when=moment, rank=fault.rank) if ranks or fault.rank else moment


def _positions(fault: Fault) -> list[int]:
    """A report of format 1 has no samples, only the bad positions along the first axis."""
    if fault.cause.why or fault.samples or fault.output is None:
        return [sample.position for sample in fault.samples][:_SAMPLES_IN_HEADLINE]
    return fault.output.samples


def headline(fault: Fault, ranks: bool = False) -> str:
    fields = {"kind": fault.kind, "when": _when(fault, ranks)}
    if fault.phase == "input":
        subject, positions = fault.subject or say("untraced_tensor"), _positions(fault)
        if positions:
            subject = say("with_samples" if len(positions) > 1 else "with_sample", subject=subject, positions=positions)
        return say("headline.table" if fault.cause.kind == "initial" else "headline.input", subject=subject, **fields)
    if fault.phase in ("parameter", "optimizer"):
        return say(f"headline.{fault.phase}", subject=fault.subject, **fields)
    phase = say_if_known(f"phase.{fault.phase}", fault.phase)
    if fault.op is None:
        id = "headline.no_op" if fault.layer is None else "headline.no_op_in"
        return say(id, phase=phase, place=layer_name(fault.layer), **fields)
    id = "headline.op" if fault.api is None or fault.api.rstrip("_").lower() == fault.op else "headline.op_inside"
    return say(id, phase=phase, op=fault.op, place=layer_name(fault.layer), api=fault.api, **fields)


def short_path(path: str) -> str:
    try:
        relative = os.path.relpath(path)
    except (OSError, ValueError):
        return path
    return path if relative.startswith("..") else relative


def short_site(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"


def location(fault: Fault) -> str | None:
    return f"{short_path(fault.file)}:{fault.line}   {fault.source or ''}".rstrip() if fault.file else None


def origin(fault: Fault) -> str | None:
    """Where in a job of several ranks it began, and when."""
    if fault.host is None:
        return None
    parts = [say_if_known(f"mesh.{axis}", f"{axis} {number}", number=number) for axis, number in fault.mesh.items()]
    parts.append(say("origin.card" if fault.card else "origin.host", host=fault.host, card=fault.card))
    if fault.update is not None:
        parts.append(say("origin.update", number=fault.update))
    if fault.micro_batch is not None:
        parts.append(say("origin.micro_batch", number=fault.micro_batch))
    return say("origin", rank=fault.rank, parts=parts)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def range_columns() -> tuple[str, ...]:
    names = (say(f"column.{name}") for name in ("shape", "dtype", "min", "max", "abs_min"))
    return ("", *names, "NaN", "+Inf", "-Inf", "")


def range_rows(fault: Fault, inputs: int | None = None) -> list[tuple[str, ...]]:
    """With at most so many of the inputs: the non-finite ones, and the first of the others."""

    def row(role: str, tensor: TensorSummary) -> tuple[str, ...]:
        remark = say("first_at", index=str(tensor.first_bad)) if tensor.first_bad else tensor.name * (role != "value")
        ranges = map(number, (tensor.min, tensor.max, tensor.abs_min))
        counts = map(str, (tensor.nan, tensor.posinf, tensor.neginf))
        return (say(f"row.{role}"), str(tensor.shape), tensor.dtype, *ranges, *counts, remark)

    chosen = sorted(range(len(fault.inputs)), key=lambda index: not fault.inputs[index].bad)[:inputs]
    rows = [row("input", fault.inputs[index]) for index in sorted(chosen)]
    rows += [row("grad_in", tensor) for tensor in fault.upstream]
    if fault.output and not fault.op:
        rows.append(row("value", fault.output))
    elif fault.output:
        rows.append(row("grad_out" if fault.upstream else "output", fault.output))
    return rows


def verdict(fault: Fault) -> str:
    """What the one op does on other devices and in other types."""
    if fault.verdict == "unknown":
        sentence = say("verdict.unknown", reason=fault.reason or say("unknown.no_reason"))
    elif fault.verdict == "data":
        sentence = say("verdict.data")
    elif fault.verdict in ("math", "precision") and fault.cause.kind == "kernel":
        sentence = say("verdict.kernel")
    else:
        sentence = say_if_known(f"verdict.{fault.verdict}", fault.verdict, device=fault.device)
    runs = [
        say("rerun", where=run.where, outcome=say_if_known(f"outcome.{run.outcome}", run.outcome))
        for run in fault.reruns
    ]
    return say("verdict.with_reruns", verdict=sentence, runs=tuple(runs)) if runs else sentence


def why(fault: Fault) -> str | None:
    return say("why", why=fault.cause.why) if fault.cause.why else None


def describe_sample(sample: Sample) -> str:
    parts = [] if sample.index is None else [say("sample.index", index=sample.index)]
    parts += [f"{key}={value!r}" for key, value in sample.labels.items()]
    return (
        say("sample", position=sample.position, parts=parts) if parts else say("sample.bare", position=sample.position)
    )


def samples(fault: Fault) -> list[str]:
    """The headline of a fault in the input has their positions already."""
    if not any(sample.labels or sample.index is not None for sample in fault.samples):
        positions = [] if fault.phase == "input" else _positions(fault)[: len(fault.samples)]
        lines = [say("samples", positions=positions)] if positions else []
        count = _SAMPLES_IN_HEADLINE
    else:
        lines, count = list(map(describe_sample, fault.samples[:_SAMPLES_SHOWN])), _SAMPLES_SHOWN
    return lines + ([say("samples.more", count=len(fault.samples) - count)] if len(fault.samples) > count else [])


def trials(fault: Fault) -> str | None:
    results = [
        say("trial.finite" if trial.finite else "trial.not_finite", change=trial.change) for trial in fault.trials
    ]
    return say("trials", results=tuple(results)) if results else None


def explanation(fault: Fault) -> list[str]:
    return [*filter(None, [why(fault)]), *samples(fault), *filter(None, [trials(fault)])]


def next_step(fault: Fault) -> str:
    return say("next", advice=_advice(fault))


def _advice(fault: Fault) -> str:
    """Where no cause is known, it says where to look, and recommends no change."""
    if fault.verdict == "device" and fault.path and fault.has_repro:
        return say("advice.send_repro", path=short_path(os.path.join(fault.path, "repro.py")))
    if fault.advice:
        return fault.advice
    if fault.verdict in ("device", "transient"):
        return say(f"advice.{fault.verdict}")
    if fault.phase in ("input", "parameter", "optimizer"):
        return say(f"advice.{fault.phase}")
    return say("advice.no_op") if fault.op is None else say("advice.no_cause", op=fault.op)


def details(fault: Fault) -> list[str]:
    lines: list[str] = [say("reached", harm=fault.harm)] if fault.harm else []
    lines += fault.notes + [say("installation", finding=finding) for finding in fault.findings]
    lines += [say("lead_up", line=line) for line in fault.lead_up]
    lines += [fault.state] if fault.state else []
    if fault.last_checkpoint:
        lines.append(say("last_checkpoint", path=short_path(fault.last_checkpoint)))
    return lines


def message(fault: Fault, ranks: bool = False) -> str:
    """Enough to act on by itself, for logs that keep only the exception. It is always in English."""
    ranges = "; ".join(
        f"{tensor.dtype}{tensor.shape} in [{number(tensor.min)}, {number(tensor.max)}]" for tensor in fault.inputs[:3]
    )
    lines = [headline(fault, ranks), location(fault), origin(fault), ranges and f"Inputs: {ranges}", verdict(fault)]
    lines += [*explanation(fault), *(fault.notes if fault.op is None else ()), fault.state, next_step(fault)]
    lines.append(fault.path and say("report_at", path=short_path(fault.path)))
    return "\n  ".join(inert(line) for line in lines if line)


def totals(skipped: int, passed: int, steps: int) -> list[str]:
    """Of the faults that a run went on after."""
    lines = [say("totals.skipped", count=skipped, steps=steps)] if skipped else []
    return lines + ([say("totals.passed", count=passed)] if passed else [])

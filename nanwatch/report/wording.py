"""Words the parts of a fault's report. The console, the page and the log all use these sentences.

What `say` returns can still be translated. Formatting it into another string loses that, so a sentence is passed on
whole, or as a field of another sentence, until `printable` turns it into the reader's language.
"""

from __future__ import annotations

import os
import re
from typing import Mapping, Sequence

from ..core.sites import Site
from ..fault import RATE_FACTOR, Fault, TensorSummary
from ..messages import localised, say, say_if_known
from .sample_lines import sample_lines

NUMERIC_RANGE_COLUMNS = range(3, 9)  # those of `range_columns` from "min" to "-Inf"

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_POSITIONS_SHOWN = 8


def escape_controls(text: object) -> str:
    """Return text with its control characters escaped, so that the user's names cannot control a terminal."""
    return _CONTROL_CHARACTER.sub(_escape, str(text))


def _escape(match: re.Match[str]) -> str:
    return match.group().encode("unicode_escape").decode()


def printable(text: object) -> str:
    """Return text as a terminal or a page shows it: in the reader's language, with control characters escaped."""
    return escape_controls(localised(text))


def number(value: float | None) -> str:
    """Return a number with three digits, or "-" for None."""
    if value is None:
        return "-"
    return f"{value:.3g}"


def short_path(path: str) -> str:
    """Return a path relative to the working directory if it is inside that, and otherwise as it is."""
    try:
        relative = os.path.relpath(path)
    except (OSError, ValueError):
        return path
    if relative.startswith(".."):
        return path
    return relative


def short_site(site: Site) -> str:
    """Return a site as "file:line"."""
    return f"{short_path(site.file)}:{site.line}"


def layer_name(layer: str | None) -> str:
    """Return the words for a layer. "" is the model itself, and None is code outside the model."""
    if layer is None:
        return say("place.outside")
    if not layer:
        return say("place.model")
    return say("place.layer", layer=layer)


def when(step: int, position: Mapping[str, int], is_training: bool = True) -> str:
    """Return the words for a step. `position` holds the toolkit's own counters, such as its epoch."""
    parts = []
    if not is_training:
        parts.append(say("when.evaluation"))
    for name, count in position.items():
        parts.append(say_if_known(f"position.{name}", f"{name} {count}", number=count))
    if parts:
        return say("when.position", step=step, parts=parts)
    return say("when", step=step)


def headline(fault: Fault, ranks: bool = False) -> str:
    """Return the first line of a report. `ranks` says that the job has several ranks, so that even rank 0 is named."""
    step = when(fault.step, fault.position, fault.training)
    if ranks or fault.rank:
        step = say("when.rank", when=step, rank=fault.rank)
    fields = {"kind": fault.kind, "when": step}

    if fault.is_finite:
        return say("headline.blow_up", when=step, place=layer_name(fault.layer or ""))
    if fault.phase == "input":
        if fault.cause.kind == "initial":
            return say("headline.table", subject=_input_subject(fault), **fields)
        return say("headline.input", subject=_input_subject(fault), **fields)
    if fault.phase in ("parameter", "optimizer"):
        return say(f"headline.{fault.phase}", subject=fault.subject, **fields)

    phase = say_if_known(f"phase.{fault.phase}", fault.phase)
    place = layer_name(fault.layer)
    if fault.op is None:
        if fault.layer is None:
            return say("headline.no_op", phase=phase, place=place, **fields)
        return say("headline.no_op_in", phase=phase, place=place, **fields)
    was_called_directly = fault.api is None or fault.api.rstrip("_").lower() == fault.op
    if was_called_directly:
        return say("headline.op", phase=phase, op=fault.op, place=place, api=fault.api, **fields)
    return say("headline.op_inside", phase=phase, op=fault.op, place=place, api=fault.api, **fields)


def _input_subject(fault: Fault) -> str:
    """Return the words for the input that was not finite, with the positions of its bad samples."""
    subject = fault.subject or say("untraced_tensor")
    positions = _sample_positions(fault)
    if not positions:
        return subject
    if len(positions) == 1:
        return say("with_sample", subject=subject, positions=positions)
    return say("with_samples", subject=subject, positions=positions)


def _sample_positions(fault: Fault) -> list[int]:
    """Return the positions in the batch of the first few bad samples."""
    if fault.cause.why or fault.samples or fault.output is None:
        return [sample.position for sample in fault.samples[:_POSITIONS_SHOWN]]
    # A report of format 1 has no samples, only the bad positions along the first axis.
    return fault.output.samples


def location(fault: Fault) -> str | None:
    """Return the file, the number and the source of the user's line, if they are known."""
    if not fault.file:
        return None
    source = fault.source or ""
    return f"{short_path(fault.file)}:{fault.line}   {source}".rstrip()


def origin(fault: Fault) -> str | None:
    """Say where and when the fault began in a job of several ranks. Return None for a single process."""
    if fault.host is None:
        return None
    parts = [say_if_known(f"mesh.{axis}", f"{axis} {index}", number=index) for axis, index in fault.mesh.items()]
    if fault.card:
        parts.append(say("origin.card", host=fault.host, card=fault.card))
    else:
        parts.append(say("origin.host", host=fault.host, card=fault.card))
    if fault.update is not None:
        parts.append(say("origin.update", number=fault.update))
    if fault.micro_batch is not None:
        parts.append(say("origin.micro_batch", number=fault.micro_batch))
    return say("origin", rank=fault.rank, parts=parts)


def range_columns() -> tuple[str, ...]:
    """Return the header of the table of the op's tensors and their ranges."""
    names = [say(f"column.{name}") for name in ("shape", "dtype", "min", "max", "abs_min")]
    return ("", *names, "NaN", "+Inf", "-Inf", "")


def range_rows(fault: Fault, max_inputs: int | None = None) -> list[tuple[str, ...]]:
    """Return a row for each input, each upstream gradient and the result of the op."""
    rows = [_range_row("input", tensor) for tensor in _inputs_to_show(fault.inputs, max_inputs)]
    rows += [_range_row("grad_in", tensor) for tensor in fault.upstream]
    if fault.output is None:
        return rows
    if not fault.op:
        rows.append(_range_row("value", fault.output))
    elif fault.upstream:
        rows.append(_range_row("grad_out", fault.output))
    else:
        rows.append(_range_row("output", fault.output))
    return rows


def _inputs_to_show(inputs: list[TensorSummary], limit: int | None) -> list[TensorSummary]:
    """Return at most `limit` inputs, in their order. The non-finite ones are chosen first."""
    non_finite = [index for index, tensor in enumerate(inputs) if tensor.bad]
    finite = [index for index, tensor in enumerate(inputs) if not tensor.bad]
    chosen = (non_finite + finite)[:limit]
    return [inputs[index] for index in sorted(chosen)]


def _range_row(role: str, tensor: TensorSummary) -> tuple[str, ...]:
    if tensor.first_bad:
        remark = say("first_at", index=str(tensor.first_bad))
    elif role == "value":
        remark = ""
    else:
        remark = str(tensor.name)  # as plain text, which is not translated
    return (
        say(f"row.{role}"),
        str(tensor.shape),
        tensor.dtype,
        number(tensor.min),
        number(tensor.max),
        number(tensor.abs_min),
        str(tensor.nan),
        str(tensor.posinf),
        str(tensor.neginf),
        remark,
    )


def verdict(fault: Fault) -> str | None:
    """Say what the failing op does on other devices and in other types."""
    if fault.is_finite:
        return None
    if fault.verdict == "unknown":
        sentence = say("verdict.unknown", reason=fault.reason or say("unknown.no_reason"))
    elif fault.verdict == "data":
        sentence = say("verdict.data")
    elif fault.verdict in ("math", "precision") and fault.cause.kind == "kernel":
        sentence = say("verdict.kernel")
    elif fault.verdict == "precision" and fault.device == "cpu":
        sentence = say("verdict.precision_on_cpu")
    else:
        sentence = say_if_known(f"verdict.{fault.verdict}", fault.verdict, device=fault.device)
    if not fault.reruns:
        return sentence

    runs = []
    for rerun in fault.reruns:
        outcome = say_if_known(f"outcome.{rerun.outcome}", rerun.outcome)
        runs.append(say("rerun", where=rerun.where, outcome=outcome))
    return say("verdict.with_reruns", verdict=sentence, runs=tuple(runs))


def explanation(fault: Fault) -> list[str]:
    """Return the lines about the cause: the evidence, and the bad samples."""
    lines = [why(fault), *sample_lines(fault)]
    return [line for line in lines if line]


def why(fault: Fault) -> str | None:
    """Return the evidence for the cause, if one was found."""
    if not fault.cause.why:
        return None
    return say("why", why=fault.cause.why)


def trials(fault: Fault) -> str | None:
    """Say which changes were tried on the step, and what each gave."""
    if not fault.trials:
        return None
    results = []
    for trial in fault.trials:
        if trial.finite:
            results.append(say("trial.finite", change=trial.change))
        else:
            results.append(say("trial.not_finite", change=trial.change))
    return say("trials", results=tuple(results))


def next_step(fault: Fault) -> str:
    """Return the line that says what to do."""
    return say("next", advice=_advice(fault))


def _advice(fault: Fault) -> str:
    """Choose the advice. If no cause is known, it says where to look and recommends no change."""
    if fault.verdict == "device" and fault.path and fault.has_repro:
        return say("advice.send_repro", path=short_path(os.path.join(fault.path, "repro.py")))
    if fault.advice:
        return fault.advice
    if fault.verdict in ("device", "transient"):
        return say(f"advice.{fault.verdict}")
    if fault.phase in ("input", "parameter", "optimizer"):
        return say(f"advice.{fault.phase}")
    if fault.op is None:
        return say("advice.no_op")
    return say("advice.no_cause", op=fault.op)


def details(fault: Fault) -> list[str]:
    """Return the remaining lines: the harm, the notes, and what is left to resume from."""
    lines = []
    if fault.harm:
        lines.append(say("reached", harm=fault.harm))
    lines += fault.notes
    lines += [say("installation", finding=finding) for finding in fault.findings]
    if fault.state:
        lines.append(fault.state)
    if fault.last_checkpoint:
        lines.append(last_checkpoint(fault.last_checkpoint, fault.onset))
    return lines


def last_checkpoint(path: str, onset: int | None) -> str:
    if onset is None:
        return say("last_checkpoint", path=short_path(path))
    return say("last_checkpoint.before_onset", path=short_path(path))


def lead_up(lines: Sequence[str]) -> list[str]:
    return [say("lead_up", line=line) for line in lines]


def onset_table(fault: Fault) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the table of the steps around the onset. It has a column for each step."""
    header = [say("column.step"), *(str(values.step) for values in fault.onset_steps)]
    rows = []
    for field, column in (("loss", "loss"), ("largest_output", "largest_output"), ("learning_rate", "rate")):
        values = [getattr(values, field) for values in fault.onset_steps]
        if any(value is not None for value in values):
            rows.append([say(f"column.{column}"), *map(number, values)])
    return header, rows


def report_path(fault: Fault) -> str | None:
    """Say where the fault's bundle is, if it has one."""
    if not fault.path:
        return None
    return say("report_at", path=short_path(fault.path))


def totals(skipped: int, passed: int, steps: int, rollbacks: int) -> list[str]:
    """Return lines that count the faults that a run went on after: the skipped steps, the rollbacks, and the others."""
    lines = []
    if skipped:
        lines.append(say("totals.skipped", count=skipped, steps=steps))
    if rollbacks:
        lines.append(say("totals.rollbacks", count=rollbacks, factor=RATE_FACTOR**rollbacks))
    if passed:
        lines.append(say("totals.passed", count=passed))
    return lines

"""Chooses and orders the lines of a fault's report: what happened, its cause, the next step, and then the evidence."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from ..fault import Fault, TensorSummary
from ..messages import say
from . import whereabouts, wording

_INPUTS_SHOWN = 4


class Line(NamedTuple):
    """A line of a report. A text of None is left out."""

    text: str | None
    style: str = ""  # one of rich's


class Table(NamedTuple):
    """A table of a report. One with no rows is left out."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range  # the columns that are aligned to the right


Part = Union[Line, Table]


def paragraphs(fault: Fault) -> list[list[Part]]:
    """Return what follows the headline. The first paragraph belongs to the headline, and any of them may be empty."""
    place: list[Part] = [Line(wording.location(fault), "cyan")]
    place += [Line(line) for line in whereabouts.lines(fault)]
    place.append(Line(wording.origin(fault)))
    everything = (place, _cause(fault), _evidence(fault), _consequences(fault))
    return [list(filter(_has_content, parts)) for parts in everything]


def _has_content(part: Part) -> bool:
    if isinstance(part, Line):
        return bool(part.text)
    return bool(part.rows)


def _cause(fault: Fault) -> list[Part]:
    parts: list[Part] = []
    if _verdict_comes_first(fault):
        parts.append(Line(telling_verdict(fault), "bold"))
    parts += [Line(line, "bold") for line in wording.explanation(fault)]
    if fault.onset_steps:  # the other lines of the lead-up repeat the table
        parts += [Line(line) for line in wording.lead_up(fault.lead_up[:1])]
        header, rows = wording.onset_table(fault)
        parts.append(Table(header, rows, range(1, len(header))))
    parts.append(Line(wording.next_step(fault), "bold green"))
    return parts


def _evidence(fault: Fault) -> list[Part]:
    parts: list[Part] = []
    if has_ranges_to_show(fault):
        rows = wording.range_rows(fault, _INPUTS_SHOWN)
        parts.append(Table(wording.range_columns(), rows, wording.NUMERIC_RANGE_COLUMNS))
    else:
        parts.append(Line(scalar_inputs(fault)))
    if not _verdict_comes_first(fault):
        parts.append(Line(telling_verdict(fault)))
    parts.append(Line(wording.trials(fault)))
    if not fault.onset_steps:
        parts += [Line(line) for line in wording.lead_up(fault.lead_up)]
    return parts


def _consequences(fault: Fault) -> list[Part]:
    parts: list[Part] = [Line(line) for line in wording.details(fault)]
    parts.append(Line(wording.report_path(fault), "dim"))
    return parts


def _verdict_comes_first(fault: Fault) -> bool:
    """Tell whether the verdict is the cause, or all that is known of it."""
    return fault.verdict in ("device", "transient") or not fault.cause.why


def telling_verdict(fault: Fault) -> str | None:
    """Return the verdict, unless it adds nothing. On the CPU there is no other device to blame."""
    has_cause = bool(fault.cause.why)
    if fault.verdict == "data" and has_cause:
        return None
    if fault.device == "cpu":
        if fault.verdict == "math":
            return None
        if has_cause and (fault.verdict == "precision" or fault.phase == "optimizer"):
            return None
    return wording.verdict(fault)


def has_ranges_to_show(fault: Fault) -> bool:
    """Tell whether any of the op's tensors has more than one element. A single number has no range."""
    tensors = [*fault.inputs, *fault.upstream]
    if fault.output is not None:
        tensors.append(fault.output)
    return any(size != 1 for tensor in tensors for size in tensor.shape)


def scalar_inputs(fault: Fault) -> str | None:
    """Return a line with the values of an op's inputs, each of which is a single number."""
    if not fault.inputs:
        return None
    return say("scalar_inputs", values=", ".join(_value_of(tensor) for tensor in fault.inputs[:_INPUTS_SHOWN]))


def _value_of(scalar: TensorSummary) -> str:
    if scalar.nan:
        return "NaN"
    if scalar.posinf:
        return "+Inf"
    if scalar.neginf:
        return "-Inf"
    return wording.number(scalar.min)


def exception_text(fault: Fault, ranks: bool = False) -> str:
    """Return the text of the exception, in English. The report has just been printed, so it only points to that."""
    return _joined([wording.headline(fault, ranks), wording.report_path(fault)])


def log_text(fault: Fault, ranks: bool = False) -> str:
    """Return the whole report for a log, in English and with no styles. Each row of a table becomes a line."""
    lines: list[str | None] = [wording.headline(fault, ranks)]
    for paragraph in paragraphs(fault):
        for part in paragraph:
            if isinstance(part, Line):
                lines.append(part.text)
            else:
                lines += [_row_as_line(part.header, row) for row in part.rows]
    return _joined(lines)


def _row_as_line(header: Sequence[str], row: Sequence[str]) -> str:
    """Return a row as in "loss: 0.5 at step 20, 9 at step 21", or without a first header "input: min -3, max 2"."""
    named_cells = zip(header[1:], row[1:])
    if header[0]:
        cells = [f"{cell} at {header[0]} {name}" for name, cell in named_cells]
    else:
        cells = [f"{name} {cell}".strip() for name, cell in named_cells if cell]
    return f"{row[0]}: {', '.join(cells)}"


def _joined(lines: Sequence[str | None]) -> str:
    return "\n  ".join(wording.escape_controls(line) for line in lines if line)

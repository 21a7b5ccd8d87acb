"""The post-mortem as one self-contained page."""

from __future__ import annotations

import numpy as np

from ..fault import Fault
from . import charts, html, wording
from .journal import HAS_INF, HAS_NAN, History
from .postmortem import Postmortem, advice, other_ranks


def _fault(fault: Fault) -> list[str]:
    location, reruns = wording.location(fault), wording.reruns(fault)
    where = charts.bad_map(fault.output.bad_map, fault.output.shape) if fault.output else ""
    facts = "".join(html.tag("li", line) for line in ([reruns] if reruns else []) + wording.details(fault))
    return [
        html.tag("pre", location) if location else "",
        html.tag("p", wording.verdict(fault), "verdict") + f"<ul>{facts}</ul>",
        html.tag("p", f"Next: {wording.next_step(fault)}", "next"),
        html.section("Ranges", html.table(wording.COLUMNS, wording.range_rows(fault))),
        html.side_by_side(html.section("Where the bad values lie", where)),
    ]


def _history(history: History, fault: Fault | None) -> list[str]:
    rows, layers = history.rows, history.meta.layers
    if not len(rows) or not layers:
        return []
    steps, count = rows["step"].tolist(), len(layers)
    halves = {"largest output": slice(count), "largest gradient": slice(count, None)}
    bad = (rows["flags"] & (HAS_NAN | HAS_INF)) > 0
    marks = [(fault.step, fault.kind)] if fault and steps[0] <= fault.step <= steps[-1] else []
    losses = {"loss": rows["loss"].tolist(), "loss scale": rows["loss_scale"].tolist()}
    finite = np.where(bad, 0, rows["peaks"])  # what is left of an overflowed tensor would flatten every curve
    peaks = {name: finite[:, half].max(axis=1).tolist() for name, half in halves.items()}
    maps = [charts.heat_map(layers, steps, finite[:, half], bad[:, half], name) for name, half in halves.items()]
    return [
        html.section(
            "Lead-up", html.side_by_side(*(charts.curves(steps, each, "step", marks) for each in (losses, peaks)))
        ),
        html.section("Layer by step", html.side_by_side(*maps)),
    ]


def postmortem_page(run: Postmortem) -> str:
    fault, first, many = next(iter(run.faults), None), next(iter(run.ranks), None), len(run.ranks) > 1
    ending = f"{f'Rank {first.rank}' if many else 'The run'} {first.describe()}" if first else ""
    parts = _fault(fault) if fault else []
    if first and not fault:
        parts += [html.tag("pre", first.site)] if first.site else []
        parts += [html.tag("p", f"Lead-up: {line}.") for line in first.lead_up]
        parts += [html.tag("p", f"Next: {advice(first)}", "next")] if first.died else []
    parts += _history(run.history, fault) if run.history else []
    lines = {
        "Later faults": [wording.headline(later, many) for later in run.faults[1:50]],
        "How it ended": ([ending] if fault and ending else []) + other_ranks(run.ranks[1:]),
        "Unreadable files": run.unreadable[:50],
    }
    parts += [html.section(title, *(html.tag("p", line) for line in group)) for title, group in lines.items()]
    parts.append(
        html.section("Environment", html.table(("", ""), run.history.meta.environment.items() if run.history else []))
    )
    return html.page(wording.headline(fault, many) if fault else ending, run.found_something, parts)

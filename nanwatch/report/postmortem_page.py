"""The post-mortem as one self-contained page."""

from __future__ import annotations

import os

import numpy as np

from ..fault import ChainLink, Fault
from ..messages import say, say_if_known
from ..storage.journal import HAS_INF, HAS_NAN, SavedJournal
from . import charts, html, wording
from .postmortem import Postmortem, other_ranks

_SAMPLES_SHOWN = 12


def _chain(fault: Fault) -> str:
    """From the cause, through the op that failed, to what the value harmed."""
    steps = [
        (link.role, say_if_known(f"chain.{link.role}", link.role), link.name, _line_of(link)) for link in fault.chain
    ]
    steps += [("harm", say("chain.harm"), fault.harm, "")] if steps and fault.harm else []
    items = "".join(
        f'<li class="{html.text(role)}">{html.tag("small", title)}{html.tag("b", name)}{html.tag("code", line)}</li>'
        for role, title, name, line in steps
    )
    return f'<ol class="chain">{items}</ol>' if items else ""


def _line_of(link: ChainLink) -> str:
    return f"{os.path.basename(link.file)}:{link.line}" if link.file else ""


def _fault(fault: Fault) -> list[str]:
    location, why = wording.location(fault), wording.why(fault)
    where = charts.bad_map(fault.output.bad_map, fault.output.shape) if fault.output else ""
    lines = [wording.origin(fault), wording.verdict(fault), *wording.details(fault)]
    trials = [(trial.change, say("outcome.finite" if trial.finite else "outcome.not_finite")) for trial in fault.trials]
    samples = [html.tag("p", wording.describe_sample(sample)) for sample in fault.samples]
    return [
        html.tag("pre", location) if location else "",
        _chain(fault),
        html.tag("p", why, "verdict") if why else "",
        f"<ul>{''.join(html.tag('li', line) for line in lines if line)}</ul>",
        html.tag("p", wording.next_step(fault), "next"),
        html.side_by_side(
            html.section(say("title.trials"), html.table((say("column.change"), say("column.result")), trials)),
            html.section(say("title.samples"), *samples[:_SAMPLES_SHOWN]),
        ),
        html.section(say("title.ranges"), html.table(wording.range_columns(), wording.range_rows(fault))),
        html.side_by_side(html.section(say("title.bad_map"), where)),
    ]


def _history(history: SavedJournal, fault: Fault | None) -> list[str]:
    rows, layers = history.rows, history.meta.layers
    if not len(rows) or not layers:
        return []
    steps, count = rows["step"].tolist(), len(layers)
    halves = {say("column.largest_output"): slice(count), say("column.largest_gradient"): slice(count, None)}
    bad = (rows["flags"] & (HAS_NAN | HAS_INF)) > 0
    marks = [(fault.step, fault.kind)] if fault and steps[0] <= fault.step <= steps[-1] else []
    losses = {say("column.loss"): rows["loss"].tolist(), say("chart.loss_scale"): rows["loss_scale"].tolist()}
    finite = np.where(bad, 0, rows["peaks"])  # what is left of an overflowed tensor would flatten every curve
    peaks = {name: finite[:, half].max(axis=1).tolist() for name, half in halves.items()}
    maps = [charts.heat_map(layers, steps, finite[:, half], bad[:, half], name) for name, half in halves.items()]
    return [
        html.section(
            say("title.lead_up"),
            html.side_by_side(*(charts.curves(steps, each, say("column.step"), marks) for each in (losses, peaks))),
        ),
        html.section(say("title.heat_map"), html.side_by_side(*maps)),
    ]


def postmortem_page(run: Postmortem) -> str:
    fault, first, many = run.main_fault, next(iter(run.ranks), None), len(run.ranks) > 1
    ending, next_step = first.headline(many) if first else "", run.next_step()
    parts = _fault(fault) if fault else []
    parts += [html.tag("pre", first.site)] if first and first.site and not fault else []
    parts += [html.tag("p", next_step, "next")] if next_step else []
    lines = {
        "title.ending": ([ending] if fault and ending else []) + other_ranks(run.ranks[1:]) + run.facts(),
        "title.rescue": run.rescue_lines(),
        "title.other_faults": [wording.headline(other, many) for other in run.other_faults[:50]],
        "title.unreadable": run.unreadable[:50],
    }
    sections = [html.section(say(id), *(html.tag("p", line) for line in group)) for id, group in lines.items()]
    history = _history(run.journal, fault) if run.journal else []
    parts += history + sections if fault else sections + history
    environment = run.journal.meta.environment if run.journal else {}
    parts.append(html.section(say("title.environment"), html.table(("", ""), environment.items())))
    return html.page(wording.headline(fault, many) if fault else ending, run.found_something, parts)

"""Writes the post-mortem of a run as one self-contained page. A part with nothing to show is "" and so is left out."""

from __future__ import annotations

import os

import numpy as np

from ..fault import Fault
from ..messages import say, say_if_known
from ..storage.journal import HAS_INF, HAS_NAN, SavedJournal
from . import charts, heat_maps, html, wording
from .sample_lines import describe_sample
from .saved_run import SavedRun

_SAMPLES_SHOWN = 12
_OTHER_FAULTS_SHOWN = 50
_UNREADABLE_FILES_SHOWN = 50


def postmortem_page(run: SavedRun) -> str:
    """Return the page. Its title is the main fault, or else how the run ended."""
    fault = run.main_fault
    ending = ""
    if run.first_rank is not None:
        ending = run.first_rank.headline(run.has_many_ranks)

    if fault is not None:
        title = wording.headline(fault, run.has_many_ranks)
        parts = _fault_parts(fault) + _chart_sections(run.journal, fault) + _run_sections(run, ending)
    else:
        title = ending
        parts = _ending_parts(run) + _run_sections(run) + _chart_sections(run.journal, None)
    environment = html.table(("", ""), run.environment.items())
    parts.append(html.section(say("title.environment"), environment))
    return html.page(title, run.found_something, parts)


def _ending_parts(run: SavedRun) -> list[str]:
    """Return the top of a page that has no main fault: the line at which the run ended, and advice."""
    parts = []
    if run.first_rank is not None and run.first_rank.site:
        parts.append(html.tag("pre", run.first_rank.site))
    next_step = run.next_step()
    if next_step:
        parts.append(html.tag("p", next_step, "next"))
    return parts


def _fault_parts(fault: Fault) -> list[str]:
    """Return the report of the main fault."""
    parts = []
    location = wording.location(fault)
    if location:
        parts.append(html.tag("pre", location))
    parts.append(_chain(fault))
    why = wording.why(fault)
    if why:
        parts.append(html.tag("p", why, "verdict"))

    lines = [wording.origin(fault), wording.verdict(fault), *wording.lead_up(fault.lead_up), *wording.details(fault)]
    items = "".join(html.tag("li", line) for line in lines if line)
    parts.append(f"<ul>{items}</ul>")
    parts.append(html.tag("p", wording.next_step(fault), "next"))

    parts.append(html.section(say("title.onset"), html.table(*wording.onset_table(fault))))
    parts.append(html.side_by_side(_trials_section(fault), _samples_section(fault)))
    ranges = html.table(wording.range_columns(), wording.range_rows(fault))
    parts.append(html.section(say("title.ranges"), ranges))
    if fault.output is not None:
        bad_map = heat_maps.bad_map(fault.output.bad_map, fault.output.shape)
        parts.append(html.side_by_side(html.section(say("title.bad_map"), bad_map)))
    return parts


def _chain(fault: Fault) -> str:
    """Return the value's way: from its cause, through the op that failed, to what it harmed."""
    if not fault.chain:
        return ""
    items = ""
    for link in fault.chain:
        title = say_if_known(f"chain.{link.role}", link.role)
        site = ""
        if link.file:
            site = f"{os.path.basename(link.file)}:{link.line}"
        items += _chain_item(link.role, title, link.name, site)
    if fault.harm:
        items += _chain_item("harm", say("chain.harm"), fault.harm, "")
    return f'<ol class="chain">{items}</ol>'


def _chain_item(role: str, title: str, name: str, site: str) -> str:
    content = html.tag("small", title) + html.tag("b", name) + html.tag("code", site)
    return f'<li class="{html.text(role)}">{content}</li>'


def _trials_section(fault: Fault) -> str:
    rows = []
    for trial in fault.trials:
        if trial.finite:
            rows.append((trial.change, say("outcome.finite")))
        else:
            rows.append((trial.change, say("outcome.not_finite")))
    header = (say("column.change"), say("column.result"))
    return html.section(say("title.trials"), html.table(header, rows))


def _samples_section(fault: Fault) -> str:
    lines = [describe_sample(sample) for sample in fault.samples[:_SAMPLES_SHOWN]]
    return _text_section(say("title.samples"), lines)


def _run_sections(run: SavedRun, ending: str = "") -> list[str]:
    """Return the sections about the whole run. `ending` is the first rank's, if the page's title does not say it."""
    ending_lines = run.other_rank_lines() + run.facts()
    if ending:
        ending_lines.insert(0, ending)
    headlines = [wording.headline(fault, run.has_many_ranks) for fault in run.other_faults[:_OTHER_FAULTS_SHOWN]]
    return [
        _text_section(say("title.ending"), ending_lines),
        _text_section(say("title.rescue"), run.rescue_lines()),
        _text_section(say("title.other_faults"), headlines),
        _text_section(say("title.unreadable"), run.unreadable[:_UNREADABLE_FILES_SHOWN]),
    ]


def _text_section(title: str, lines: list[str]) -> str:
    paragraphs = [html.tag("p", line) for line in lines]
    return html.section(title, *paragraphs)


def _chart_sections(journal: SavedJournal | None, fault: Fault | None) -> list[str]:
    """Return the curves and the heat maps of the journal's steps, with a mark at the step of the fault."""
    if journal is None or not len(journal.rows) or not journal.meta.layers:
        return []
    rows = journal.rows
    layers = journal.meta.layers
    steps = rows["step"].tolist()
    bad = (rows["flags"] & (HAS_NAN | HAS_INF)) > 0
    peaks = np.where(bad, 0, rows["peaks"])  # the finite rest of an overflowed tensor would flatten every curve

    cells_by_name = {
        say("column.largest_output"): slice(len(layers)),
        say("column.largest_gradient"): slice(len(layers), None),
    }
    peak_series = {}
    maps = []
    for name, cells in cells_by_name.items():
        peak_series[name] = peaks[:, cells].max(axis=1).tolist()
        maps.append(heat_maps.layer_map(layers, steps, peaks[:, cells], bad[:, cells], name))
    loss_series = {
        say("column.loss"): rows["loss"].tolist(),
        say("chart.loss_scale"): rows["loss_scale"].tolist(),
    }

    marks = []
    if fault is not None and steps[0] <= fault.step <= steps[-1]:
        marks.append((fault.step, fault.kind))
    if fault is not None and fault.onset is not None and steps[0] <= fault.onset < fault.step:
        marks.append((fault.onset, say("chart.onset")))
    loss_chart = charts.curves(steps, loss_series, say("column.step"), marks)
    peak_chart = charts.curves(steps, peak_series, say("column.step"), marks)
    return [
        html.section(say("title.lead_up"), html.side_by_side(loss_chart, peak_chart)),
        html.section(say("title.heat_map"), html.side_by_side(*maps)),
    ]

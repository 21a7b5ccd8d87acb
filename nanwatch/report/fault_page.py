"""Writes the report of one fault as HTML, for the page of a run and for a notebook."""

from __future__ import annotations

import os

from ..fault import Fault
from ..messages import say, say_if_known
from . import fault_report, heat_maps, html, whereabouts, wording
from .sample_lines import describe_sample

_SAMPLES_SHOWN = 12


def fault_parts(fault: Fault) -> list[str]:
    """Return all that follows the headline."""
    parts = []
    location = wording.location(fault)
    if location:
        parts.append(html.tag("pre", location))
    parts += [html.tag("p", line) for line in whereabouts.lines(fault)]
    parts.append(_chain(fault))
    why = wording.why(fault)
    if why:
        parts.append(html.tag("p", why, "verdict"))
    parts.append(html.tag("p", wording.next_step(fault), "next"))

    lines = [wording.origin(fault), fault_report.telling_verdict(fault)]
    if not fault_report.has_ranges_to_show(fault):
        lines.append(fault_report.scalar_inputs(fault))
    lines += wording.lead_up(fault.lead_up)
    lines += wording.details(fault)
    items = "".join(html.tag("li", line) for line in lines if line)
    parts.append(f"<ul>{items}</ul>")

    parts.append(html.section(say("title.onset"), html.table(*wording.onset_table(fault))))
    parts.append(html.side_by_side(_trials_section(fault), _samples_section(fault)))
    if not fault_report.has_ranges_to_show(fault):
        return parts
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
    return html.text_section(say("title.samples"), lines)

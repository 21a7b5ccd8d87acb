"""Lays out an audit for a terminal, and as an HTML page."""

from __future__ import annotations

from ..report import bars, html
from ..report.console import Screen
from . import wording
from .data import AuditData
from .fix import fix_code

# On a terminal
_MAX_OVERFLOWS_SHOWN = 8
_MAX_LAYERS_SHOWN = 8

_NUMBER_COLUMNS = range(1, len(wording.LAYER_COLUMNS))
_CHART_CAPTION = "Headroom is the type's largest value over the layer's peak. Below 1, the layer overflows."


def show_audit(screen: Screen, result: AuditData) -> None:
    """Print the report of an audit."""
    if result.is_safe:
        screen.title(wording.headline(result), "bold green")
    else:
        screen.title(wording.headline(result), "bold red")
    for point in wording.points(result, _MAX_OVERFLOWS_SHOWN):
        screen.line(point.text)
        screen.line(point.location, "cyan", indent=4)
    rows = wording.layer_rows(result, _MAX_LAYERS_SHOWN)
    if rows:
        screen.line()
        screen.table(wording.LAYER_COLUMNS, rows, _NUMBER_COLUMNS)
    screen.line()
    for line in wording.summary(result):
        screen.line(line)
    screen.line(f"Next: {wording.next_step(result)}", "bold green")
    code = fix_code(result)
    if code:
        screen.line()
        for line in code.splitlines():
            screen.line(line, indent=0)  # so that it can be pasted


def audit_page(result: AuditData) -> str:
    """Return the report of an audit as one HTML document."""
    parts = []
    for point in wording.points(result):
        parts.append(html.tag("p", point.text))
        if point.location:
            parts.append(html.tag("pre", point.location))
    parts += [html.tag("p", line) for line in wording.summary(result)]
    parts.append(html.tag("p", f"Next: {wording.next_step(result)}", "next"))

    code = fix_code(result)
    if code:
        lines = "\n".join(map(html.text, code.splitlines()))
        parts.append(f"<pre>{lines}</pre>")
    headroom = [(wording.layer_label(each.layer), each.headroom) for each in wording.ranges_shown(result)]
    if headroom:
        chart = bars.ratios(headroom, "layers, in the order in which they run")
        parts.append(html.section("Headroom by layer", html.tag("p", _CHART_CAPTION), chart))
    parts.append(html.section("Peaks by layer", html.table(wording.LAYER_COLUMNS, wording.layer_rows(result))))
    return html.page(wording.headline(result), not result.is_safe, parts)

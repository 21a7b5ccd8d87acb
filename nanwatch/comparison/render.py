"""Lays out a comparison for a terminal, and as an HTML page."""

from __future__ import annotations

from ..report import charts, html
from ..report.console import Screen
from . import wording
from .data import ComparisonData

_MAX_LAYERS_SHOWN = 12  # on a terminal
_MAX_MARKS = 3  # in the chart: so many origins, and so many amplifiers
_NUMBER_COLUMNS = range(1, len(wording.LAYER_COLUMNS))


def show_comparison(screen: Screen, result: ComparisonData) -> None:
    """Print the report of a comparison."""
    if result.origin is None:
        screen.title(wording.headline(result), "bold green")
    else:
        screen.title(wording.headline(result), "bold red")
    for point in wording.points(result):
        screen.line(point.text)
        screen.line(point.location, "cyan", indent=4)
    screen.line()
    screen.table(wording.LAYER_COLUMNS, wording.layer_rows(result, _MAX_LAYERS_SHOWN), _NUMBER_COLUMNS)
    if result.environment:
        screen.line()
        screen.table(wording.environment_columns(result), wording.environment_rows(result))
    screen.line()
    screen.line(f"Next: {wording.next_step(result)}", "bold green")


def comparison_page(result: ComparisonData) -> str:
    """Return the report of a comparison as one HTML document."""
    parts = []
    for point in wording.points(result):
        paragraph = html.tag("p", point.text)
        if point.location:
            paragraph += html.tag("pre", point.location)
        parts.append(paragraph)
    parts.append(html.tag("p", f"Next: {wording.next_step(result)}", "next"))

    layer_table = html.table(wording.LAYER_COLUMNS, wording.layer_rows(result))
    environment_table = html.table(wording.environment_columns(result), wording.environment_rows(result))
    parts.append(html.section("Relative error by depth", _error_chart(result)))
    parts.append(html.section("Error by layer", layer_table))
    parts.append(html.section("Environment", environment_table))

    has_problem = result.origin is not None
    return html.page(wording.headline(result), has_problem, parts)


def _error_chart(result: ComparisonData) -> str:
    """Plot the relative errors of all ops in order, and mark the first origins and amplifiers."""
    depths = list(range(len(result.ops)))
    series = {
        "difference from the reference": [op.relative for op in result.ops],
        "made by the op itself": [op.made for op in result.ops],
        "allowed by rounding": [op.allowed for op in result.ops],
    }
    marked = result.origins[:_MAX_MARKS] + result.amplifiers[:_MAX_MARKS]
    marks = [(result.ops.index(op), op.op) for op in marked]
    return charts.curves(depths, series, "op: forward, then backward", marks, wide=True)

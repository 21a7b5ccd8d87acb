"""A comparison for a terminal, and as a page."""

from __future__ import annotations

from ..report import charts, html
from ..report.console import Screen
from . import wording
from .data import ComparisonData

_LAYERS_SHOWN = 12


def show_comparison(screen: Screen, result: ComparisonData) -> None:
    screen.title(wording.headline(result), "bold red" if result.origin else "bold green")
    for text, location in wording.sections(result):
        screen.line(text)
        screen.line(location, "cyan", indent=4)
    screen.line()
    screen.table(wording.LAYER_COLUMNS, wording.layer_rows(result, _LAYERS_SHOWN), range(1, 5))
    if result.environment:
        screen.line()
        screen.table(("differs", result.device, "here"), wording.environment_rows(result))
    screen.line()
    screen.line(f"Next: {wording.next_step(result)}", "bold green")


def comparison_page(result: ComparisonData) -> str:
    points = [
        html.tag("p", text) + (html.tag("pre", location) if location else "")
        for text, location in wording.sections(result)
    ]
    depth = list(range(len(result.ops)))
    series = {
        "difference from the reference": [op.relative for op in result.ops],
        "made by the op itself": [op.made for op in result.ops],
        "allowed by rounding": [op.allowed for op in result.ops],
    }
    marks = [(result.ops.index(op), op.op) for op in result.origins[:3] + result.amplifiers[:3]]
    return html.page(
        wording.headline(result),
        result.origin is not None,
        [
            *points,
            html.tag("p", f"Next: {wording.next_step(result)}", "next"),
            html.section(
                "Relative error by depth", charts.curves(depth, series, "op: forward, then backward", marks, wide=True)
            ),
            html.section("Error by layer", html.table(wording.LAYER_COLUMNS, wording.layer_rows(result))),
            html.section(
                "Environment", html.table(("differs", result.device, "here"), wording.environment_rows(result))
            ),
        ],
    )

"""Holds the result of `nanwatch audit`, and lays it out. Unlike a layer, a model file cannot be fixed with code."""

# These annotations are evaluated when a worker's answer is read, so they use only what Python 3.8 can evaluate.
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

from ..auditing import wording
from ..auditing.data import AuditData
from ..comparison.wording import Point
from ..core.plain import to_plain
from ..report import bars, html
from ..report.console import Screen

_ROWS_ON_A_TERMINAL = 8
_COLUMNS = ("op", "peak", "headroom")


@dataclass
class OpPlace:
    """Says where an op is in an exported program."""

    index: Optional[int] = None
    parameter: Optional[str] = None  # the nearest one


@dataclass
class ModelAudit:
    """The audit of an exported model. Each op counts as a layer of its own, except in `audit.overflows`."""

    audit: AuditData
    places: List[OpPlace]  # for each overflow

    def to_dict(self) -> Dict[str, Any]:
        """Return the audit as strict JSON data."""
        data = self.audit.to_dict()
        for overflow, place in zip(data["overflows"], self.places):
            overflow.update(to_plain(place))
        return data

    def show(self) -> None:
        """Print the report."""
        screen = Screen()
        if self.audit.is_safe:
            screen.title(wording.headline(self.audit), "bold green")
        else:
            screen.title(wording.headline(self.audit), "bold red")
        for point in self._points(_ROWS_ON_A_TERMINAL):
            screen.line(point.text)
            screen.line(point.location, "cyan", indent=4)
        rows = self._rows(_ROWS_ON_A_TERMINAL)
        if rows:
            screen.line()
            screen.table(_COLUMNS, rows, range(1, len(_COLUMNS)))
        screen.line()
        for line in wording.summary(self.audit):
            screen.line(line)
        screen.line(f"Next: {self._next_step()}", "bold green")

    def to_html(self, path: Path) -> None:
        """Write one self-contained page."""
        parts = []
        for point in self._points(None):
            parts.append(html.tag("p", point.text))
            if point.location:
                parts.append(html.tag("pre", point.location))
        parts += [html.tag("p", line) for line in wording.summary(self.audit)]
        parts.append(html.tag("p", f"Next: {self._next_step()}", "next"))
        headroom = [(wording.layer_label(each.layer), each.headroom) for each in wording.ranges_shown(self.audit)]
        if headroom:
            parts.append(html.section("Headroom by op", bars.ratios(headroom, "ops, in the order in which they run")))
        parts.append(html.section("Peaks by op", html.table(_COLUMNS, self._rows(None))))
        path.write_text(html.page(wording.headline(self.audit), not self.audit.is_safe, parts), encoding="utf-8")

    def _rows(self, limit: Optional[int]) -> List[Any]:
        return [row[: len(_COLUMNS)] for row in wording.layer_rows(self.audit, limit)]

    def _points(self, limit: Optional[int]) -> List[Point]:
        points = wording.points(self.audit, limit)
        for position, place in enumerate(self.places[:limit]):
            text = points[position].text
            if place.index is not None:
                text += f" It is op {place.index} of the program."
            if place.parameter is not None:
                text += f" The nearest parameter is {place.parameter}."
            points[position] = Point(text, points[position].location)
        return points

    def _next_step(self) -> str:
        audit = self.audit
        if audit.keep_float32:
            advice = f"keep these ops in float32 when you convert the model: {', '.join(audit.keep_float32)}."
        elif audit.custom_black_list:
            advice = f"keep these kinds of op in float32 when you convert the model: {audit.custom_black_list!r}."
        else:
            return wording.next_step(audit)
        if audit.fixed_error is not None:
            advice += f" In emulation, the error of the outputs was then {audit.fixed_error:.2g}."
        if any(each.in_float32 for each in audit.overflows):
            advice += " What happens in float32 too needs its own fix."
        return advice

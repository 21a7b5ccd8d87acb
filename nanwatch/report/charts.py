"""Draws line charts with a logarithmic axis, as inline SVG. Lengths are in pixels, and y grows downwards."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Sequence

from . import svg
from .wording import printable

_WIDTH = 510
_WIDE_WIDTH = 1040

# The edges of the area in which the lines are drawn.
_LEFT = 48
_TOP = 28
_BOTTOM = 190
_RIGHT_MARGIN = 16
_BOTTOM_MARGIN = 38

_X_INTERVALS = 4
_MAX_Y_INTERVALS = 5
_LINE_HEIGHT = 13
_LETTER_WIDTH = 6.5
_LEGEND_GAP = 18
_FLIP_LABEL_AT = 0.8  # beyond this share of the width, a mark has its name on its left


class _Point(NamedTuple):
    x: float
    log_y: float  # log10 of the magnitude


class _Axes:
    """Converts data to positions in the image."""

    def __init__(self, xs: Sequence[float], log_ys: Sequence[float], width: int) -> None:
        self.width = width
        self._first_x = min(xs)
        self._x_span = max(max(xs) - min(xs), 1)
        self._low = math.floor(min(log_ys))
        self._high = max(math.ceil(max(log_ys)), self._low + 1)

    def image_x(self, x: float) -> float:
        share = (x - self._first_x) / self._x_span
        return _LEFT + share * (self.width - _LEFT - _RIGHT_MARGIN)

    def image_y(self, log_y: float) -> float:
        share = (log_y - self._low) / (self._high - self._low)
        return _BOTTOM - share * (_BOTTOM - _TOP)

    def x_ticks(self) -> list[int]:
        ticks = {round(self._first_x + self._x_span * index / _X_INTERVALS) for index in range(_X_INTERVALS + 1)}
        return sorted(ticks)

    def y_ticks(self) -> range:
        interval = math.ceil((self._high - self._low) / _MAX_Y_INTERVALS)
        return range(self._low, self._high + 1, interval)


def curves(
    xs: Sequence[float],
    series: Mapping[str, Sequence[float]],
    x_name: str,
    marks: Sequence[tuple[float, str]] = (),
    wide: bool = False,
) -> str:
    """Draw the magnitudes of each series, and a named vertical line for each mark.

    Zeros and non-finite values are left out, and the line goes straight on to the next value. Return "" if no value
    remains. `page.css` has colours for three series.
    """
    lines = {}
    log_ys: list[float] = []
    for name, ys in series.items():
        points = [_Point(x, math.log10(abs(y))) for x, y in zip(xs, ys) if y and math.isfinite(y)]
        if points:
            lines[name] = points
            log_ys += [point.log_y for point in points]
    if not lines:
        return ""

    width = _WIDE_WIDTH if wide else _WIDTH
    axes = _Axes(xs, log_ys, width)
    elements = _draw_axes(axes, x_name) + _draw_lines(axes, lines) + _draw_marks(axes, marks)
    title = ", ".join(printable(name) for name in series)
    return svg.image(width, _BOTTOM + _BOTTOM_MARGIN, title, elements)


def _draw_axes(axes: _Axes, x_name: str) -> list[str]:
    elements = [svg.label((_LEFT + axes.width) / 2, _BOTTOM + 32, x_name, "middle")]
    for log_y in axes.y_ticks():
        y = axes.image_y(log_y)
        elements.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{axes.width - _RIGHT_MARGIN}"/>')
        elements.append(svg.label(_LEFT - 6, y + 4, f"1e{log_y}", "end"))
    for x in axes.x_ticks():
        elements.append(svg.label(axes.image_x(x), _BOTTOM + 16, x, "middle"))
    return elements


def _draw_lines(axes: _Axes, lines: Mapping[str, list[_Point]]) -> list[str]:
    """Draw each line, and its name in the legend."""
    elements = []
    legend_x = float(_LEFT)
    for index, (name, points) in enumerate(lines.items()):
        if len(points) == 1:
            points = points * 2  # a line of no length shows as a dot
        path = " ".join(f"{axes.image_x(point.x):.1f},{axes.image_y(point.log_y):.1f}" for point in points)
        elements.append(f'<polyline class="line{index}" points="{path}"/>')
        elements.append(svg.label(legend_x, 14, name, css=f"key{index}"))
        legend_x += _text_width(name) + _LEGEND_GAP
    return elements


def _text_width(text: str) -> float:
    """Estimate the width of a label. A Chinese character is two letters wide, and takes two bytes in GB 18030."""
    return _LETTER_WIDTH * len(printable(text).encode("gb18030"))


def _draw_marks(axes: _Axes, marks: Sequence[tuple[float, str]]) -> list[str]:
    elements = []
    for index, (value, name) in enumerate(marks):
        x = axes.image_x(value)
        y = _TOP + 12 + _LINE_HEIGHT * index
        elements.append(f'<path class="mark" d="M{x:.1f} {_TOP}V{_BOTTOM}"/>')
        if x > axes.width * _FLIP_LABEL_AT:
            elements.append(svg.label(x - 4, y, name, "end", "alarm"))
        else:
            elements.append(svg.label(x + 4, y, name, "start", "alarm"))
    return elements

"""Draws a bar chart of ratios, as inline SVG. Lengths are in pixels, and y grows downwards."""

from __future__ import annotations

import math
from typing import Sequence

from . import svg

_WIDTH = 1040
_LEFT = 48
_RIGHT = 1024
_TOP = 12
_BOTTOM = 212
_HEIGHT = 240
_MAX_BAR_STEP = 60
_BAR_SHARE = 0.8
_MAX_Y_INTERVALS = 6
_LETTER_WIDTH = 6.5

_LOW_RATIO = 4
_COLOUR_BELOW_ONE = "#c2183a"
_COLOUR_LOW = "#d9730d"
_COLOUR_HIGH = "#265c9e"


def ratios(bars: Sequence[tuple[str, float]], x_name: str) -> str:
    """Draw a bar from 1 to each named ratio, on a logarithmic axis. The ratios must be positive and finite."""
    logs = [math.log10(ratio) for _, ratio in bars]
    low = math.floor(min(0, *logs))
    high = math.ceil(max(1, *logs))

    def image_y(log: float) -> float:
        return _BOTTOM - (log - low) / (high - low) * (_BOTTOM - _TOP)

    elements = []
    for log in range(low, high + 1, math.ceil((high - low) / _MAX_Y_INTERVALS)):
        elements.append(f'<path class="grid" d="M{_LEFT} {image_y(log):.1f}H{_RIGHT}"/>')
        elements.append(svg.label(_LEFT - 6, image_y(log) + 4, f"{10.0**log:g}", "end"))

    step = min((_RIGHT - _LEFT) / len(bars), _MAX_BAR_STEP)
    has_room_for_names = all(len(name) * _LETTER_WIDTH <= step for name, _ in bars)
    for index, (name, ratio) in enumerate(bars):
        x = _LEFT + index * step
        top, bottom = sorted([image_y(logs[index]), image_y(0)])
        elements.append(
            svg.box(x, top, step * _BAR_SHARE, max(bottom - top, 2), _colour(ratio), f"{name}: {ratio:.3g}")
        )
        if has_room_for_names:
            elements.append(svg.label(x + step * _BAR_SHARE / 2, _BOTTOM + 16, name, "middle"))
    elements.append(f'<path class="mark" d="M{_LEFT} {image_y(0):.1f}H{_RIGHT}"/>')
    if not has_room_for_names:
        name, ratio = min(bars, key=lambda bar: bar[1])
        elements.append(svg.label(_LEFT, _BOTTOM + 20, x_name))
        elements.append(svg.label(_RIGHT, _BOTTOM + 20, f"lowest: {name}, at {ratio:.3g}", "end"))
    return svg.image(_WIDTH, _HEIGHT, x_name, elements)


def _colour(ratio: float) -> str:
    if ratio < 1:
        return _COLOUR_BELOW_ONE
    if ratio < _LOW_RATIO:
        return _COLOUR_LOW
    return _COLOUR_HIGH

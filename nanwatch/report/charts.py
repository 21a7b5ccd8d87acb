"""Charts as inline SVG."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import numpy as np

from ..messages import say
from .html import text
from .wording import printable

_MAX_ROWS, _MAX_COLUMNS = 120, 128
_BAD = "#d81b3c"
_RAMP = np.array([(236, 242, 248), (130, 176, 214), (38, 92, 158), (14, 24, 66)])


def _label(x: float, y: float, content: object, anchor: str = "start", css: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{css}">{text(content)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str = "") -> str:
    title = f"<title>{text(tip)}</title>" if tip else ""
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}">{title}</rect>'


def _svg(width: int, height: float, name: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height:.0f}" role="img" aria-label="{text(name)}">{"".join(parts)}</svg>'


def curves(
    xs: Sequence[float],
    series: Mapping[str, Sequence[float]],
    x_name: str,
    marks: Sequence[tuple[float, str]] = (),
    wide: bool = False,
) -> str:
    """Magnitudes on a logarithmic axis. Zeros and non-finite values are left out."""
    points = {
        name: [(x, math.log10(abs(y))) for x, y in zip(xs, ys) if y and math.isfinite(y)] for name, ys in series.items()
    }
    heights = [height for line in points.values() for _, height in line]
    if not heights:
        return ""
    width, left, top, bottom = 1040 if wide else 510, 48, 28, 190
    low = math.floor(min(heights))
    high = max(math.ceil(max(heights)), low + 1)
    first, span = min(xs), max(max(xs) - min(xs), 1)

    def across(x: float) -> float:
        return left + (x - first) / span * (width - left - 16)

    def down(height: float) -> float:
        return bottom - (height - low) / (high - low) * (bottom - top)

    parts = [_label((left + width) / 2, bottom + 32, x_name, "middle")]
    for power in range(low, high + 1, math.ceil((high - low) / 5)):
        parts.append(f'<path class="grid" d="M{left} {down(power):.1f}H{width - 16}"/>')
        parts.append(_label(left - 6, down(power) + 4, f"1e{power}", "end"))
    parts += [
        _label(across(x), bottom + 16, x, "middle")
        for x in sorted({round(first + span * share / 4) for share in range(5)})
    ]
    legend = float(left)
    for index, (name, line) in enumerate(item for item in points.items() if item[1]):
        path = " ".join(f"{across(x):.1f},{down(height):.1f}" for x, height in line * (2 if len(line) == 1 else 1))
        parts += [f'<polyline class="line{index}" points="{path}"/>', _label(legend, 14, name, css=f"key{index}")]
        legend += 6.5 * len(printable(name).encode("gb18030")) + 18  # a Chinese character is two letters wide
    for index, (x, name) in enumerate(marks):
        at, on_right = across(x), across(x) > width * 0.8
        parts.append(f'<path class="mark" d="M{at:.1f} {top}V{bottom}"/>')
        parts.append(
            _label(at + (-4 if on_right else 4), top + 12 + 13 * index, name, "end" if on_right else "start", "alarm")
        )
    return _svg(width, bottom + 38, ", ".join(map(printable, series)), parts)


def bad_map(shares: Sequence[Sequence[float]], shape: Sequence[int]) -> str:
    rows = [row[:_MAX_COLUMNS] for row in shares[:_MAX_ROWS] if row]
    if not rows or not shape:
        return ""
    width, height = 460 / max(map(len, rows)), min(18.0, 130 / len(rows))
    parts = [_box(44, 18, 460, height * len(rows), "#e3eaf2"), _label(38, 28, 0, "end")]
    parts += [_label(38, 16 + height * len(rows), shape[0] - 1, "end")] if len(rows) > 1 else []
    parts.append(_label(44, 12, say("chart.axes", shape=str(list(shape)))))
    for y, row in enumerate(rows):
        for x, share in enumerate(row):
            if share > 0:
                colour = f"{_BAD}{round(140 + 115 * min(share, 1)):02x}"
                parts.append(
                    _box(
                        44 + x * width, 18 + y * height, width, height, colour, say("chart.share", share=f"{share:.0%}")
                    )
                )
    return _svg(510, 24 + height * len(rows), say("chart.bad_map"), parts)


def _colour(share: float) -> str:
    channels = (np.interp(share, np.linspace(0, 1, len(_RAMP)), _RAMP[:, channel]) for channel in range(3))
    return "#" + "".join(f"{round(channel):02x}" for channel in channels)


def heat_map(names: Sequence[str], steps: Sequence[int], peaks: np.ndarray, bad: np.ndarray, name: str) -> str:
    """`peaks` and `bad` are [step, layer]. Of many layers, those that are non-finite or largest are shown."""
    steps, peaks, bad = steps[-_MAX_COLUMNS:], peaks[-_MAX_COLUMNS:], bad[-_MAX_COLUMNS:]
    with np.errstate(all="ignore"):
        logs = np.log10(peaks.astype(float))
    known = np.isfinite(logs)
    if not known.any():
        return ""
    weight = np.where(known, logs, -99).max(axis=0) + 100 * bad.any(axis=0)
    rows = sorted(layer for layer in np.argsort(-weight, kind="stable")[:_MAX_ROWS] if weight[layer] > -99)
    low, high = np.floor(logs[known].min()), np.floor(logs[known].max()) + 1
    left, width, height = 150, 356 / len(steps), 13
    parts = [
        _label(0, 12, name, css="key0"),
        _label(left + 76, 12, f"1e{low:.0f}", "end"),
        _label(left + 184, 12, f"1e{high:.0f}"),
    ]
    parts += [_box(left + 80 + 10 * index, 3, 10.5, 10, _colour(index / 9)) for index in range(10)]
    parts += [_box(left + 262, 3, 10, 10, _BAD), _label(left + 276, 12, say("chart.bad"))]
    for row, layer in enumerate(rows):
        y, label = 22 + row * height, names[layer] or say("chart.model")
        parts.append(_label(left - 6, y + 10, label if len(label) < 24 else "\u2026" + label[-22:], "end"))
        for column in np.flatnonzero(known[:, layer] | bad[:, layer]).tolist():
            colour = _BAD if bad[column, layer] else _colour((logs[column, layer] - low) / (high - low))
            parts.append(
                _box(
                    left + column * width,
                    y,
                    width + 0.3,
                    height - 1,
                    colour,
                    say("chart.cell", step=steps[column], peak=float(peaks[column, layer])),
                )
            )
    bottom = 22 + len(rows) * height + 13
    parts += [_label(left, bottom, say("when", step=steps[0])), _label(left + 356, bottom, steps[-1], "end")]
    return _svg(510, bottom + 5, say("chart.heat_map", name=name), parts)

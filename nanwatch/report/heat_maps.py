"""Draws grids of coloured cells, as inline SVG. Lengths are in pixels, and y grows downwards."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..messages import say
from . import svg

_WIDTH = 510
_MAX_ROWS = 120
_MAX_COLUMNS = 128
_NON_FINITE_COLOUR = "#d81b3c"

# The map of one tensor.
_TENSOR_LEFT = 44
_TENSOR_TOP = 18
_TENSOR_WIDTH = 460
_TENSOR_HEIGHT = 130
_TENSOR_MAX_ROW_HEIGHT = 18.0
_FINITE_COLOUR = "#e3eaf2"
_MIN_OPACITY = 140
_MAX_OPACITY = 255

# The map of all layers.
_LAYERS_LEFT = 150
_LAYERS_TOP = 22
_LAYERS_WIDTH = 356
_LAYERS_ROW_HEIGHT = 13
_MAX_NAME_LENGTH = 23
_LEGEND_COLOURS = 10
_RAMP = np.array([(236, 242, 248), (130, 176, 214), (38, 92, 158), (14, 24, 66)])  # RGB, from small to large

# A layer's priority is log10 of its largest peak, and these two lie outside the range of that.
_NEVER_MEASURED = -99
_NON_FINITE_BONUS = 100


def bad_map(shares: Sequence[Sequence[float]], shape: Sequence[int]) -> str:
    """Draw where a tensor's non-finite values lie. `shares` holds their share in each cell, with axis 0 down."""
    rows = [row[:_MAX_COLUMNS] for row in shares[:_MAX_ROWS] if row]
    if not rows or not shape:
        return ""
    cell_width = _TENSOR_WIDTH / max(len(row) for row in rows)
    cell_height = min(_TENSOR_MAX_ROW_HEIGHT, _TENSOR_HEIGHT / len(rows))
    height = cell_height * len(rows)

    elements = [
        svg.box(_TENSOR_LEFT, _TENSOR_TOP, _TENSOR_WIDTH, height, _FINITE_COLOUR),
        svg.label(_TENSOR_LEFT - 6, _TENSOR_TOP + 10, 0, "end"),
    ]
    if len(rows) > 1:
        elements.append(svg.label(_TENSOR_LEFT - 6, _TENSOR_TOP - 2 + height, shape[0] - 1, "end"))
    elements.append(svg.label(_TENSOR_LEFT, 12, say("chart.axes", shape=str(list(shape)))))

    for row_index, row in enumerate(rows):
        for column, share in enumerate(row):
            if share > 0:
                x = _TENSOR_LEFT + column * cell_width
                y = _TENSOR_TOP + row_index * cell_height
                tooltip = say("chart.share", share=f"{share:.0%}")
                elements.append(svg.box(x, y, cell_width, cell_height, _share_colour(share), tooltip))
    return svg.image(_WIDTH, _TENSOR_TOP + 6 + height, say("chart.bad_map"), elements)


def _share_colour(share: float) -> str:
    """Return a red that is the more opaque, the more of a cell is non-finite."""
    opacity = round(_MIN_OPACITY + (_MAX_OPACITY - _MIN_OPACITY) * min(share, 1))
    return f"{_NON_FINITE_COLOUR}{opacity:02x}"


def layer_map(layers: Sequence[str], steps: Sequence[int], peaks: np.ndarray, bad: np.ndarray, title: str) -> str:
    """Draw the peak of each layer at each recent step. `peaks` and `bad` are indexed by [step, layer]."""
    steps = steps[-_MAX_COLUMNS:]
    peaks = peaks[-_MAX_COLUMNS:]
    bad = bad[-_MAX_COLUMNS:]
    with np.errstate(all="ignore"):
        powers = np.log10(peaks.astype(float))
    known = np.isfinite(powers)
    if not known.any():
        return ""
    low = np.floor(powers[known].min())
    high = np.floor(powers[known].max()) + 1
    cell_width = _LAYERS_WIDTH / len(steps)

    elements = _draw_legend(title, low, high)
    y = _LAYERS_TOP
    for layer in _layers_to_draw(powers, bad):
        elements.append(svg.label(_LAYERS_LEFT - 6, y + 10, _short_name(layers[layer]), "end"))
        for column in np.flatnonzero(known[:, layer] | bad[:, layer]).tolist():
            if bad[column, layer]:
                colour = _NON_FINITE_COLOUR
            else:
                colour = _ramp_colour((powers[column, layer] - low) / (high - low))
            x = _LAYERS_LEFT + column * cell_width
            tooltip = say("chart.cell", step=steps[column], peak=float(peaks[column, layer]))
            elements.append(svg.box(x, y, cell_width + 0.3, _LAYERS_ROW_HEIGHT - 1, colour, tooltip))
        y += _LAYERS_ROW_HEIGHT

    y += _LAYERS_ROW_HEIGHT
    elements.append(svg.label(_LAYERS_LEFT, y, say("when", step=steps[0])))
    elements.append(svg.label(_LAYERS_LEFT + _LAYERS_WIDTH, y, steps[-1], "end"))
    return svg.image(_WIDTH, y + 5, say("chart.heat_map", name=title), elements)


def _layers_to_draw(powers: np.ndarray, bad: np.ndarray) -> list[int]:
    """Return the indices of the measured layers. Of too many, keep those that are non-finite or largest."""
    priority = np.where(np.isfinite(powers), powers, _NEVER_MEASURED).max(axis=0)
    priority[bad.any(axis=0)] += _NON_FINITE_BONUS
    highest = np.argsort(-priority, kind="stable")[:_MAX_ROWS]
    return sorted(layer for layer in highest if priority[layer] > _NEVER_MEASURED)


def _draw_legend(title: str, low: float, high: float) -> list[str]:
    elements = [
        svg.label(0, 12, title, css="key0"),
        svg.label(_LAYERS_LEFT + 76, 12, f"1e{low:.0f}", "end"),
        svg.label(_LAYERS_LEFT + 184, 12, f"1e{high:.0f}"),
    ]
    for index in range(_LEGEND_COLOURS):
        colour = _ramp_colour(index / (_LEGEND_COLOURS - 1))
        elements.append(svg.box(_LAYERS_LEFT + 80 + 10 * index, 3, 10.5, 10, colour))
    elements.append(svg.box(_LAYERS_LEFT + 262, 3, 10, 10, _NON_FINITE_COLOUR))
    elements.append(svg.label(_LAYERS_LEFT + 276, 12, say("chart.bad")))
    return elements


def _short_name(layer: str) -> str:
    """Return a layer's name, or the end of a long one. The model itself has the name ""."""
    if not layer:
        return say("chart.model")
    if len(layer) <= _MAX_NAME_LENGTH:
        return layer
    return "\u2026" + layer[-(_MAX_NAME_LENGTH - 1) :]


def _ramp_colour(share: float) -> str:
    """Return the colour for a share from 0, the lightest, to 1, the darkest."""
    stops = np.linspace(0, 1, len(_RAMP))
    colour = "#"
    for channel in _RAMP.T:
        colour += f"{round(np.interp(share, stops, channel)):02x}"
    return colour

"""Builds the SVG elements that charts are made of. All text in them is escaped."""

from __future__ import annotations

from typing import Iterable

from .html import text


def label(x: float, y: float, content: object, anchor: str = "start", css: str = "") -> str:
    """Return a line of text. `anchor` says which point of it lies at `x`: "start", "middle" or "end"."""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{css}">{text(content)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str, tooltip: str = "") -> str:
    """Return a filled rectangle."""
    title = ""
    if tooltip:
        title = f"<title>{text(tooltip)}</title>"
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}">{title}</rect>'


def image(width: int, height: float, name: str, elements: Iterable[str]) -> str:
    """Return a whole image. A screen reader says its `name`."""
    content = "".join(elements)
    return f'<svg viewBox="0 0 {width} {height:.0f}" role="img" aria-label="{text(name)}">{content}</svg>'

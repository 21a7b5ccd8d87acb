"""Builds the parts of a self-contained page. The page has no script, and all its text passes through `text`."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import Iterable, Sequence

from ..messages import language
from .wording import printable

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def text(value: object) -> str:
    """Return a value as escaped text, in the reader's language."""
    return escape(printable(value))


def tag(name: str, content: object, css: str = "") -> str:
    """Return an element that holds only text. `css` is its class."""
    if css:
        return f'<{name} class="{css}">{text(content)}</{name}>'
    return f"<{name}>{text(content)}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of text, or "" if it has no rows."""
    body = "".join(_table_row("td", row) for row in rows)
    if not body:
        return ""
    head = _table_row("th", header)
    return f'<div class="scroll"><table>{head}{body}</table></div>'


def _table_row(cell_tag: str, cells: Sequence[str]) -> str:
    content = "".join(tag(cell_tag, cell) for cell in cells)
    return f"<tr>{content}</tr>"


def section(title: str, *parts: str) -> str:
    """Put parts, which are HTML already, under a heading. Return "" if all of them are empty."""
    content = "".join(parts)
    if not content:
        return ""
    heading = tag("h2", title)
    return f"<section>{heading}{content}</section>"


def text_section(title: str, lines: Iterable[str]) -> str:
    """Put lines of text under a heading. Return "" if there are none."""
    paragraphs = [tag("p", line) for line in lines]
    return section(title, *paragraphs)


def side_by_side(*parts: str) -> str:
    """Put parts, which are HTML already, into columns. Return "" if all of them are empty."""
    content = "".join(parts)
    if not content:
        return ""
    return f'<div class="columns">{content}</div>'


def page(title: str, is_bad: bool, parts: Iterable[str]) -> str:
    """Return the whole document. Its title is red if `is_bad`, and green otherwise."""
    title_css = "bad" if is_bad else "good"
    pieces = [
        "<!doctype html>\n",
        f'<html lang="{language()}"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        tag("title", f"nanwatch: {printable(title)}"),
        f"<style>body {{ margin: 0; }}{_style()}</style></head><body>",
        '<main class="nanwatch">',
        tag("p", "nanwatch", "brand"),
        tag("h1", title, title_css),
        *parts,
        "</main></body></html>\n",
    ]
    return "".join(pieces)


def fragment(title: str, parts: Iterable[str]) -> str:
    """Return a report to put into another page, such as a notebook. Its style applies to nothing outside it."""
    heading = tag("h1", title, "bad")
    return f'<style>{_style()}</style><div class="nanwatch">{heading}{"".join(parts)}</div>'


def _style() -> str:
    return Path(__file__).with_name("page.css").read_text(encoding="utf-8")

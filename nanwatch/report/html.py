"""The parts of a self-contained page. It has no script, and all text passes through `text`."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import Iterable, Sequence

from ..messages import language
from .wording import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def text(value: object) -> str:
    return escape(printable(value))


def tag(name: str, content: object, css: str = "") -> str:
    return f'<{name} class="{css}">{text(content)}</{name}>' if css else f"<{name}>{text(content)}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
    head = "".join(tag("th", name) for name in header)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>' if body else ""


def section(title: str, *parts: str) -> str:
    return f"<section>{tag('h2', title)}{''.join(parts)}</section>" if any(parts) else ""


def side_by_side(*parts: str) -> str:
    return f'<div class="columns">{"".join(parts)}</div>' if any(parts) else ""


def page(title: str, is_bad: bool, parts: Iterable[str]) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return (
        f'<!doctype html>\n<html lang="{language()}"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', f'nanwatch: {printable(title)}')}<style>{style}</style></head><body><main>"
        f"{tag('p', 'nanwatch', 'brand')}{tag('h1', title, 'bad' if is_bad else 'good')}"
        f"{''.join(parts)}</main></body></html>\n"
    )

"""Defines the object that `audit` returns."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import IO

from ..report.console import Screen
from .data import AuditData, LayerRange, Overflow
from .fix import fix_code
from .render import audit_page, show_audit

__all__ = ["Audit", "LayerRange", "Overflow"]


class Audit(AuditData):
    """Says what mixed precision would do to a model, and what to keep in float32."""

    @property
    def code(self) -> str:
        """The Python code that applies the fix to `model`, or "" if there is no fix."""
        return fix_code(self)

    def show(self, stream: IO[str] | None = None) -> None:
        """Print the report."""
        show_audit(Screen(stream), self)

    def to_html(self, path: str | os.PathLike) -> None:
        """Write one self-contained page, with a chart of the headroom by layer."""
        Path(path).write_text(audit_page(self), encoding="utf-8")

    def __str__(self) -> str:
        text = io.StringIO()
        self.show(text)
        return text.getvalue()

"""Defines the object that `compare` returns."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import IO

from ..report.console import Screen
from .data import ComparedOp, ComparisonData, LayerError
from .render import comparison_page, show_comparison

__all__ = ["ComparedOp", "Comparison", "LayerError"]


class Comparison(ComparisonData):
    """Says where one step on a device differs from the same step on a reference, and by how much."""

    def show(self, stream: IO[str] | None = None) -> None:
        """Print the report."""
        show_comparison(Screen(stream), self)

    def to_html(self, path: str | os.PathLike) -> None:
        """Write one self-contained page, with a plot of error by depth."""
        Path(path).write_text(comparison_page(self), encoding="utf-8")

    def __str__(self) -> str:
        text = io.StringIO()
        self.show(text)
        return text.getvalue()

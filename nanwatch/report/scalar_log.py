"""Sends a run's numbers to the user's `writer`, such as VisualDL's LogWriter."""

from __future__ import annotations

import math
from typing import Any

from ..core.interruptions import is_interruption
from ..errors import brief
from ..messages import say
from .notices import warn


class ScalarLog:
    """Writes scalars to the user's `writer`, if there is one. A writer that fails is dropped, and the run goes on."""

    def __init__(self, writer: Any) -> None:
        self.writer = writer

    def add(self, name: str, value: float | None, step: int) -> None:
        """Write one scalar under the tag `nanwatch/<name>`, unless it is unknown or not finite."""
        if self.writer is None:
            return
        if value is None or not math.isfinite(value):
            return
        try:
            self.writer.add_scalar(f"nanwatch/{name}", value, step)
        except Exception as error:
            if is_interruption(error):
                raise
            self.writer = None
            warn(say("writer_failed", error=brief(error)))

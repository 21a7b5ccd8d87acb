"""Passes the flags of `nanwatch run --audit` to the script's process."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "NANWATCH_RUN_AUDIT"


class Request(NamedTuple):
    """Says what to audit."""

    dtype: str
    level: str = "O1"
    steps: int = 5

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}


def requested() -> Request | None:
    """Return what the command that started this process has asked for, if anything."""
    text = os.environ.get(VARIABLE)
    if not text:
        return None
    return Request(*json.loads(text))

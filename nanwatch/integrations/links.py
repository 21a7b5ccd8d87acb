"""Gives a rescue's file the second name that a toolkit looks for, without a copy."""

from __future__ import annotations

import os
from pathlib import Path


def link(file: str | Path, name: str | Path) -> None:
    """Make `name` lead to `file`."""
    try:
        os.link(file, name)
    except OSError:  # many network file systems have no hard links
        os.symlink(os.path.relpath(file, os.path.dirname(name)), name)

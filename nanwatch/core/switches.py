"""Reads on and off as people type them. Every variable and option of that kind takes the same words."""

from __future__ import annotations

import os

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")


def meaning_of(value: object) -> bool | None:
    """Return True for a word that means on, False for one that means off, and None for anything else."""
    word = str(value).strip().strip("'\"").lower()
    if word in _ON:
        return True
    if word in _OFF:
        return False
    return None


def is_set(variable: str) -> bool:
    """Return whether an environment variable is on."""
    return bool(meaning_of(os.environ.get(variable, "")))

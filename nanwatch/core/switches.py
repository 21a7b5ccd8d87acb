"""Reads on and off as people type them. Every variable and option of that kind takes the same words."""

from __future__ import annotations

import os

_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def meaning_of(value: object) -> bool | None:
    """None if it is neither on nor off."""
    return _WORDS.get(str(value).strip().strip("'\"").lower())


def is_set(variable: str) -> bool:
    """Whether an environment variable is on."""
    return bool(meaning_of(os.environ.get(variable, "")))

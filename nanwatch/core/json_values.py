"""Turns dataclasses into values that strict JSON can hold."""

from __future__ import annotations

import dataclasses
import math
from typing import Any


def to_plain(value: Any) -> Any:
    """Return a value as dicts, lists, strings and numbers.

    JSON has no NaN or Inf, so those become the strings "nan", "inf" and "-inf".
    """
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): to_plain(element) for key, element in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(element) for element in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if isinstance(value, str):
        return "".join(value)  # gives a plain `str` for any subclass, whatever its `__str__` does
    return value

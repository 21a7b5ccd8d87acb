"""Finds the arguments of Paddle's functions that save and load, whether they are given by position or by name."""

from __future__ import annotations

from typing import Any

_CONTENT_KEYWORDS = ("obj", "layer", "state_dict")
_PATH_KEYWORDS = ("path", "f")


def content_and_path(args: tuple, kwargs: dict) -> tuple[Any, Any]:
    """Return what is saved or filled, and the file. Either is None if it is not given."""
    content = _argument(args, kwargs, 0, _CONTENT_KEYWORDS)
    path = _argument(args, kwargs, 1, _PATH_KEYWORDS)
    return content, path


def first_argument(args: tuple, kwargs: dict) -> Any:
    """Return the first argument, whatever its name, or None if there is none."""
    arguments = [*args, *kwargs.values()]
    if not arguments:
        return None
    return arguments[0]


def _argument(args: tuple, kwargs: dict, position: int, keywords: tuple[str, ...]) -> Any:
    if position < len(args):
        return args[position]
    for keyword in keywords:
        if keyword in kwargs:
            return kwargs[keyword]
    return None

"""Puts Paddle's own errors into ordinary words. Their text is about Paddle's C++ code, and a verdict must be plain."""

from __future__ import annotations

import re

from ..errors import brief
from ..messages import say

# As in "RuntimeError: (NotFound) The kernel with key ...". The name in brackets is Paddle's code for the error.
_PADDLE_ERROR = re.compile(r"\w*Error: .*?\((?P<code>[A-Z][a-z]+(?:[A-Z][a-z]+)*)\) ")
_CODES = """
    InvalidArgument NotFound OutOfRange AlreadyExists ResourceExhausted PreconditionNotMet PermissionDenied
    ExecutionTimeout Unimplemented Unavailable Fatal External InvalidType
""".split()  # noqa: SIM905


def plain_cause(error: BaseException) -> str:
    """Describe an error in a few words, as the reason for a verdict."""
    return in_plain_words(brief(error))


def in_plain_words(description: str) -> str:
    """Reword what `errors.brief` has made of one of Paddle's errors. Return any other description as it is."""
    if description.startswith("MemoryError"):
        return say("error.no_memory")
    match = _PADDLE_ERROR.match(description)
    if match is None or match["code"] not in _CODES:
        return description
    if match["code"] == "ResourceExhausted":
        return say("error.no_memory")
    if match["code"] in ("NotFound", "Unimplemented") and "kernel" in description:
        return say("error.no_kernel")
    if match["code"] in ("InvalidArgument", "InvalidType", "OutOfRange"):
        return say("error.arguments")
    return say("error.in_paddle")

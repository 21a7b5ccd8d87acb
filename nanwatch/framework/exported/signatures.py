"""Reads the arguments of each op from the C++ header in Paddle's wheel. No Python function lists them all rightly."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

import paddle

_HEADER = "include/paddle/phi/api/include/api.h"
_DECLARATION = re.compile(r"^PADDLE_API [^(]*?(\w+)\((.*)\);$", re.MULTILINE)
_OUT_ARGUMENT = re.compile(r",? ?paddle::optional<[^=&]*\*>+ predefined_out.*")
_LIST_DEFAULT = re.compile(r"\{[^}]*\}")
_NOISE = re.compile(r"const |&|paddle::|std::|phi::")


class Argument(NamedTuple):
    """One argument of an op."""

    name: str
    kind: str  # its C++ type without namespaces, such as "vector<int>" or "optional<Tensor>"


@functools.lru_cache(maxsize=None)
def signatures() -> dict[str, list[Argument]]:
    """Return the arguments of each op, by the op's name. A wheel without the header gives none."""
    try:
        text = Path(paddle.__file__).parent.joinpath(_HEADER).read_text("utf-8")
    except OSError:
        return {}
    return {name: _parse(arguments) for name, arguments in _DECLARATION.findall(text)}


def _parse(text: str) -> list[Argument]:
    text = _LIST_DEFAULT.sub("", _OUT_ARGUMENT.sub("", text))
    arguments = []
    for declaration in text.split(","):
        kind, _, name = declaration.partition("=")[0].strip().rpartition(" ")
        if name:
            arguments.append(Argument(name, _NOISE.sub("", kind)))
    return arguments

"""Carries sentences through JSON. Fields hold plain English, and a table beside them has each one's id and fields."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from . import Sentence, say

KEY = "sentences"
_MAX_DEPTH = 12


def table_of(value: Any) -> dict[str, Any]:
    """Of all the sentences in a dataclass."""
    table: dict[str, Any] = {}
    if isinstance(value, Sentence):
        fields = {name: {"tuple": each} if type(each) is tuple else each for name, each in value.fields.items()}
        table[str(value)], value = [value.id, fields], value.fields
    if dataclasses.is_dataclass(value):
        value = vars(value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
        table.update(table_of(item))
    return table


def with_sentences(data: Any) -> Any:
    """The JSON object, with a Sentence for each text that its table knows."""
    if not isinstance(data, dict) or not isinstance(data.get(KEY), dict):
        return data
    table, known = data[KEY], {}

    def sentence(text: str, depth: int) -> str:
        if text in table and text not in known:
            known[text] = text
            # The table may be damaged, or from a release that words a sentence otherwise. The English then stands.
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
                id, fields = table[text]
                said = say(id, **{name: revived(each, depth - 1) for name, each in fields.items()})
                known[text] = said if said == text else text
        return known.get(text, text)

    def revived(node: Any, depth: int) -> Any:
        if depth and isinstance(node, str):
            return sentence(node, depth)
        if depth and isinstance(node, list):
            return [revived(item, depth - 1) for item in node]
        if depth and isinstance(node, dict) and isinstance(node.get("tuple"), list):
            return tuple(revived(node["tuple"], depth))
        if depth and isinstance(node, dict):
            return {key: revived(item, depth - 1) for key, item in node.items()}
        return node

    return revived({key: value for key, value in data.items() if key != KEY}, _MAX_DEPTH)

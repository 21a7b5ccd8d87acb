"""Carries sentences through JSON, so that a file can be read in any language.

The fields of a file hold plain English. A table beside them maps each such text to `[id, fields]`. JSON has no tuples,
so the table writes a tuple as `{"tuple": [...]}`.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable

from . import Sentence, say_as_stored

KEY = "sentences"  # the table's key in a JSON object
_MAX_DEPTH = 12  # text that is nested deeper than this stays plain English


def table_of(value: Any) -> dict[str, Any]:
    """Return the table of all the sentences in a value, such as a dataclass, at any depth."""
    table = {}
    if isinstance(value, Sentence):
        table[str(value)] = _entry_for(value)
    for child in _children_of(value):
        table.update(table_of(child))
    return table


def _entry_for(sentence: Sentence) -> list[Any]:
    fields = {}
    for name, value in sentence.fields.items():
        if type(value) is tuple:
            fields[name] = {"tuple": value}
        else:
            fields[name] = value
    return [sentence.id, fields]


def _children_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Sentence):
        return value.fields.values()
    if dataclasses.is_dataclass(value):
        return vars(value).values()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple)):
        return value
    return ()


def with_sentences(data: Any) -> Any:
    """Return a JSON object without its table, and with a Sentence in place of each text that the table has.

    Data that has no table is returned as it is.
    """
    if not isinstance(data, dict) or not isinstance(data.get(KEY), dict):
        return data
    content = {key: value for key, value in data.items() if key != KEY}
    return _TableReader(data[KEY]).restore(content, _MAX_DEPTH)


class _TableReader:
    """Turns texts back into sentences with the help of one table, which may be damaged."""

    def __init__(self, table: dict[str, Any]) -> None:
        self._table = table
        self._restored: dict[str, str] = {}

    def restore(self, node: Any, depth: int) -> Any:
        """Return a copy of a JSON value with its sentences and tuples restored, down to `depth` levels."""
        if depth == 0:
            return node
        if isinstance(node, str):
            return self._restore_text(node, depth)
        if isinstance(node, list):
            return [self.restore(item, depth - 1) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("tuple"), list):
            return tuple(self.restore(node["tuple"], depth))
        return {key: self.restore(item, depth - 1) for key, item in node.items()}

    def _restore_text(self, text: str, depth: int) -> str:
        if text not in self._table:
            return text
        if text not in self._restored:
            self._restored[text] = text  # ends the recursion if a damaged entry has itself as a field
            self._restored[text] = self._say_again(text, depth)
        return self._restored[text]

    def _say_again(self, text: str, depth: int) -> str:
        """Return the Sentence that the table has for `text`, or else `text` itself.

        The plain English is kept if the entry is damaged, or if this release has no such sentence.
        """
        try:
            id, fields = self._table[text]
            restored_fields = {name: self.restore(value, depth - 1) for name, value in fields.items()}
            return say_as_stored(text, id, restored_fields)
        except (LookupError, TypeError, ValueError, AttributeError):
            return text

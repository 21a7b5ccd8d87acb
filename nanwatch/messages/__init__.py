"""Builds the sentences that nanwatch says about a run. Each is a whole sentence, found by its id in a catalogue."""

from __future__ import annotations

import locale
import os
from typing import Any, Mapping

from . import en, zh

_LANGUAGE_VARIABLES = ("NANWATCH_LANG", "LC_ALL", "LC_MESSAGES", "LANG")  # the first that is set decides
_CHINESE_PREFIXES = ("zh", "chinese")  # Windows names its locales in words
_TUPLE_SEPARATOR = "   "


class Sentence(str):
    """Holds English text with its id and fields, so that it can be said again in another language."""

    id: str
    fields: dict[str, Any]


def say(id: str, /, **fields: object) -> str:
    """Return the English sentence with this id, with its fields filled in.

    A field may be another sentence, a list to join with commas, or a tuple to set side by side.
    """
    formatted_fields = {name: _format_field(value) for name, value in fields.items()}
    sentence = Sentence(_fill_in(en.SENTENCES, id, formatted_fields))
    sentence.id = id
    sentence.fields = formatted_fields
    return sentence


def say_as_stored(text: str, id: str, fields: Mapping[str, Any]) -> str:
    """Return a sentence from a file. It keeps the English of the release that wrote it, and can still be translated.

    So an id must never be given another meaning. Raise LookupError if the id or the fields do not fit the catalogue.
    """
    sentence = Sentence(text)
    sentence.id = id
    sentence.fields = {name: _format_field(value) for name, value in fields.items()}
    _fill_in(en.SENTENCES, id, sentence.fields)
    return sentence


def say_if_known(id: str, otherwise: str, /, **fields: object) -> str:
    """Return the sentence with this id, or `otherwise` if there is none. Use it for an id that comes from a file."""
    if id not in en.SENTENCES:
        return otherwise
    return say(id, **fields)


def id_of(text: object) -> str | None:
    """Return the id of a sentence, or None for any other text."""
    if isinstance(text, Sentence):
        return text.id
    return None


def language() -> str:
    """Return the reader's language, "zh" or "en". `NANWATCH_LANG` decides, or else the locale."""
    if _locale_name().lower().startswith(_CHINESE_PREFIXES):
        return "zh"
    return "en"


def localised(text: Any) -> Any:
    """Return a sentence, or a list or tuple of them, in the reader's language.

    Any other text is the user's own, and stays as it is.
    """
    if _is_list_or_plain_tuple(text):
        items = [localised(item) for item in text]
        return type(text)(items)
    if not isinstance(text, Sentence) or language() == "en":
        return text
    fields = {name: localised(value) for name, value in text.fields.items()}
    return _fill_in(zh.SENTENCES, text.id, fields)


def _locale_name() -> str:
    for variable in _LANGUAGE_VARIABLES:
        name = os.environ.get(variable, "").strip()
        if name:
            return name
    return locale.setlocale(locale.LC_CTYPE)  # with one argument, this only reads the locale


def _is_list_or_plain_tuple(value: object) -> bool:
    """Return whether a field has several items. A named tuple, such as a call site, is a single value."""
    return isinstance(value, list) or type(value) is tuple


def _format_field(value: Any) -> Any:
    """Turn a field into text, or into a list or tuple of texts. A float gets three significant digits."""
    if _is_list_or_plain_tuple(value):
        items = [_format_field(item) for item in value]
        return type(value)(items)
    if isinstance(value, float):
        return f"{value + 0.0:.3g}"  # adding 0 turns -0 into 0
    if isinstance(value, str):
        return value  # `str()` would turn a Sentence into plain text
    return str(value)


def _fill_in(catalogue: Mapping[str, str], id: str, fields: Mapping[str, Any]) -> str:
    """Put formatted fields into the catalogue's sentence with this id."""
    texts = {}
    for name, value in fields.items():
        if type(value) is list:
            texts[name] = catalogue["comma"].join(value)
        elif type(value) is tuple:
            texts[name] = _TUPLE_SEPARATOR.join(value)
        else:
            texts[name] = value
    return catalogue[id].format(**texts)

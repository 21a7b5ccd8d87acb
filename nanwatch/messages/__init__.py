"""Every sentence that nanwatch says of a run, whole and by id."""

from __future__ import annotations

import locale
import os
from typing import Any, Mapping

from . import en, zh


class Sentence(str):
    """English text that remembers its id and fields, so that it can be said again in another language."""

    id: str
    fields: dict[str, Any]


def say(id: str, /, **fields: object) -> str:
    """A field may be another sentence, a list to join with commas, or a tuple to set side by side."""
    plain = {name: _plain(value) for name, value in fields.items()}
    sentence = Sentence(_filled(en.SENTENCES, id, plain))
    sentence.id, sentence.fields = id, plain
    return sentence


def say_if_known(id: str, otherwise: str, /, **fields: object) -> str:
    """For an id that is made from what a file holds."""
    return say(id, **fields) if id in en.SENTENCES else otherwise


def _plain(value: object) -> Any:
    """Real numbers get three digits."""
    if isinstance(value, list) or type(value) is tuple:
        return type(value)(map(_plain, value))
    if isinstance(value, float):
        return f"{value + 0.0:.3g}"  # the sum turns -0 into 0
    return value if isinstance(value, str) else str(value)


def _filled(catalogue: Mapping[str, str], id: str, fields: Mapping[str, Any]) -> str:
    separators: dict[type, str] = {list: catalogue["comma"], tuple: "   "}
    joined = {name: separators[type(value)].join(value) for name, value in fields.items() if type(value) in separators}
    return catalogue[id].format(**{**fields, **joined})


def language() -> str:
    """`NANWATCH_LANG`, else the locale. Windows names its locales in words."""
    names = (os.environ.get(each, "").strip() for each in ("NANWATCH_LANG", "LC_ALL", "LC_MESSAGES", "LANG"))
    name = next(filter(None, names), None) or locale.setlocale(locale.LC_CTYPE)
    return "zh" if name.lower().startswith(("zh", "chinese")) else "en"


def localised(text: Any) -> Any:
    """A sentence in the reader's language. Any other text is the user's own, and stays as it is."""
    if isinstance(text, list) or type(text) is tuple:
        return type(text)(map(localised, text))
    if not isinstance(text, Sentence) or language() == "en":
        return text
    return _filled(zh.SENTENCES, text.id, {name: localised(value) for name, value in text.fields.items()})

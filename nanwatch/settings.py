"""Options from outside the program. A flag wins over a keyword, that over YAML, and that over the environment."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from typing import Any, Mapping

from .core import switches
from .messages import say
from .options import Options, nearest, suggestion
from .report.notices import warn
from .storage.folder import START_VARIABLE, from_start

_PREFIX = "NANWATCH_"
_KEYS = [field.name for field in dataclasses.fields(Options) if field.name != "writer"]
_OTHER_VARIABLES = ("OFF", "DIR", "JOB", "DEBUG", "CORE", "LANG", "NOTIFY", "OPTIONS", "START")
_SWITCHES = ("NANWATCH_OFF", "NANWATCH_DEBUG")
FLAGS_VARIABLE = "NANWATCH_OPTIONS"  # the flags of `nanwatch run`, as JSON
# Brackets around all the patterns. Those inside one, as in "block[01].best", come in pairs.
_WHOLE_LIST = re.compile(r"\[([^][]|\[[^][]*\])*\]|\(.*\)|\{.*\}", re.DOTALL)
_complained_of: set[str] = set()


def is_off() -> bool:
    for variable in _SWITCHES:
        if os.environ.get(variable, "").strip():
            _truth(variable, os.environ[variable])
    return switches.is_set("NANWATCH_OFF")


def keywords_for(given: Mapping[str, Any], config: Any = None) -> dict[str, Any] | None:
    """Those that are set anywhere. None if nanwatch is switched off. `config` is a toolkit's whole configuration."""
    if is_off():
        return None
    section = _section_of(config)
    if section is None:
        return None
    keywords = {**_from_environment(), **section, **given}
    for name, value in json.loads(os.environ.get(FLAGS_VARIABLE, "{}")).items():
        if name == "allow" and isinstance(given.get(name), (str, list, tuple, set, frozenset)):
            value = [*value, *Options(allow=given[name]).allow]
        elif name in given and given[name] != value:
            _complain(say("settings.flag_wins", keyword=name, value=repr(value)))
        keywords[name] = value
    return keywords


def config_of(owner: Any) -> Any:
    """Of a toolkit's Trainer, Engine or Solver."""
    configs = (getattr(owner, name, None) for name in ("cfg", "config"))
    return next((config for config in configs if isinstance(config, Mapping)), None)


def _from_environment() -> dict[str, Any]:
    """Under `nanwatch run`, the command has already complained of unknown variables."""
    keywords = {}
    known = [_PREFIX + name.upper() for name in (*_KEYS, *_OTHER_VARIABLES)]
    for variable, text in os.environ.items():
        key = variable[len(_PREFIX) :].lower()
        if variable in known and key in _KEYS and text.strip():
            keywords[key] = _checked(variable, key, text)
        elif variable.upper().startswith(_PREFIX) and variable not in known and START_VARIABLE not in os.environ:
            name = nearest(key, (name[len(_PREFIX) :] for name in known))
            id = "settings.misspelt_variable" if name else "settings.unknown_variable"
            _complain(say(id, variable=variable, nearest=f"{_PREFIX}{name}"))
    language = os.environ.get("NANWATCH_LANG", "").strip()
    if language and not language.lower().startswith(("en", "zh", "chinese")):
        _complain(say("settings.unknown_language", value=repr(language)))
    return keywords


def _complain(message: str) -> None:
    """Once, and with no error: the variable may be meant for another release."""
    if message not in _complained_of:
        _complained_of.add(message)
        warn(message)


def _section_of(config: Any) -> dict[str, Any] | None:
    """None for `NanWatch: false`."""
    names = [name for name in config if _normal(name).replace("_", "") == "nanwatch"] if config else []
    if len(names) > 1:
        raise ValueError(f"the configuration has two sections for nanwatch, {names[0]} and {names[1]}: keep one")
    for name in config if config and not names else ():
        if _normal(name).startswith("nan") and nearest(_normal(name)[3:], ["watch"]):
            _complain(say("settings.unknown_section", name=name))
    section = config[names[0]] if names else None
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        return {} if _truth(f"the {names[0]} section, if it has no options,", section) else None
    where, keywords = f"the {names[0]} section of the configuration", {}
    for name, value in section.items():
        key = _normal(name)
        if key not in _KEYS or key in keywords:
            problem = f"sets {key} twice" if key in keywords else f"has no option {name!r}{suggestion(key, _KEYS)}"
            raise ValueError(f"{where} is wrong: it {problem}")
        if value is not None:
            keywords[key] = _checked(where, key, value)
    return keywords


def _normal(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def _checked(where: str, key: str, value: Any) -> Any:
    try:
        parsed = _parsed(key, value)
        Options(**{key: parsed})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} is wrong: {error}") from None
    return parsed


def _parsed(key: str, value: Any) -> Any:
    """What people type: any letter case, spaces around, a list with commas."""
    if key in ("bundle_data", "rescue"):
        return _truth(key, value)
    if not isinstance(value, str):
        return list(value) if key == "allow" else value
    text = value.strip()
    if key == "allow":
        return patterns_in(text)
    if key == "out_dir":
        return from_start(text)
    return int(text) if text.isdecimal() else text.lower()


def patterns_in(text: str) -> list[str]:
    """Split a list as people type one: with commas, semicolons or spaces, and with or without quotes and brackets."""
    words = re.sub(r"""["',;，；、]""", " ", text).strip()
    if _WHOLE_LIST.fullmatch(words):
        words = words[1:-1]
    return words.split()


def _truth(name: str, value: Any) -> bool:
    meaning = switches.meaning_of(value)
    if meaning is None:
        raise ValueError(f"{name} must be true or false, not {value!r}{suggestion(value, ('true', 'false'))}")
    return meaning

"""Reads the options that are set outside the program, and merges them with its keywords.

A flag of `nanwatch run` wins over a keyword, a keyword over a toolkit's YAML, and the YAML over the environment.
"""

from __future__ import annotations

import json
import os
from typing import Any, Mapping

from .core import switches
from .messages import say
from .options import TEXT_OPTIONS, Options, nearest, parse_switch, suggestion
from .report.notices import warn
from .storage.folder import START_VARIABLE

FLAGS_VARIABLE = "NANWATCH_OPTIONS"  # holds the flags of `nanwatch run`, as JSON

_PREFIX = "NANWATCH_"
_OPTION_OF_VARIABLE = {_PREFIX + name.upper(): name for name in TEXT_OPTIONS}
# The variables that set no option, without the prefix.
_OTHER_VARIABLES = ("OFF", "DIR", "JOB", "DEBUG", "CORE", "LANG", "NOTIFY", "OPTIONS", "START")
_SWITCH_VARIABLES = ("NANWATCH_OFF", "NANWATCH_DEBUG")
_LANGUAGE_PREFIXES = ("en", "zh", "chinese")

_warnings_given: set[str] = set()


def keywords_for(given: Mapping[str, Any], config: Any = None) -> dict[str, Any] | None:
    """Return the keywords that are set anywhere, or None if nanwatch is switched off.

    `given` has the keywords that the program passed. `config` is a toolkit's whole configuration.
    """
    _check_switch_variables()
    if switches.is_set("NANWATCH_OFF"):
        return None
    from_config = _keywords_from_config(config)
    if from_config is None:
        return None
    from_environment = _keywords_from_environment()
    _check_language()
    from_flags = _keywords_from_flags(given)
    return {**from_environment, **from_config, **given, **from_flags}


def config_of(owner: Any) -> Any:
    """Return the configuration of a toolkit's Trainer, Engine or Solver, or None if `owner` has none."""
    for attribute in ("cfg", "config"):
        config = getattr(owner, attribute, None)
        if isinstance(config, Mapping):
            return config
    return None


def _keywords_from_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that `nanwatch run` sets, and warn of each keyword of the program that they replace.

    `--allow` replaces nothing: it adds to the program's patterns.
    """
    flags = json.loads(os.environ.get(FLAGS_VARIABLE, "{}"))
    keywords = dict(flags)
    for name, value in flags.items():
        if name not in given:
            continue
        if name == "allow" and isinstance(given[name], (str, list, tuple, set, frozenset)):
            given_patterns = Options(allow=given[name]).allow
            keywords[name] = [*value, *given_patterns]
        elif given[name] != value:
            _warn_once(say("settings.flag_wins", keyword=name, value=repr(value)))
    return keywords


def _keywords_from_environment() -> dict[str, Any]:
    """Return the keywords that variables set. An empty variable sets nothing."""
    keywords = {}
    for variable, text in os.environ.items():
        name = _OPTION_OF_VARIABLE.get(variable)
        if name is None:
            _warn_if_unknown(variable)
        elif text.strip():
            keywords[name] = _parse(name, text, source=variable)
    return keywords


def _warn_if_unknown(variable: str) -> None:
    """Warn of a variable that has nanwatch's prefix and no meaning. It is no error: another release may know it."""
    if not variable.upper().startswith(_PREFIX):
        return
    if START_VARIABLE in os.environ:
        return  # this process is under `nanwatch run`, which has already warned
    suffix = variable[len(_PREFIX) :]
    if variable.startswith(_PREFIX) and suffix in _OTHER_VARIABLES:
        return
    match = nearest(suffix, [*TEXT_OPTIONS, *_OTHER_VARIABLES])
    if match is None:
        _warn_once(say("settings.unknown_variable", variable=variable))
    else:
        _warn_once(say("settings.misspelt_variable", variable=variable, nearest=_PREFIX + match.upper()))


def _check_switch_variables() -> None:
    """Raise ValueError for a variable that must be on or off, and is neither."""
    for variable in _SWITCH_VARIABLES:
        text = os.environ.get(variable, "")
        if text.strip():
            parse_switch(variable, text)


def _check_language() -> None:
    """Warn if NANWATCH_LANG names a language that has no catalogue."""
    language = os.environ.get("NANWATCH_LANG", "").strip()
    if language and not language.lower().startswith(_LANGUAGE_PREFIXES):
        _warn_once(say("settings.unknown_language", value=repr(language)))


def _keywords_from_config(config: Any) -> dict[str, Any] | None:
    """Return the keywords in the NanWatch section of a toolkit's configuration, or None for `NanWatch: false`."""
    if not config:
        return {}
    title = _find_section(config)
    if title is None:
        _warn_of_misspelt_sections(config)
        return {}
    section = config[title]
    if section is None:
        return {}
    if isinstance(section, Mapping):
        return _keywords_from_section(section, source=f"the {title} section of the configuration")
    is_on = parse_switch(f"the {title} section, if it has no options,", section)
    if is_on:
        return {}
    return None


def _find_section(config: Any) -> Any:
    """Return the key of nanwatch's section as the user spelt it, or None if there is no such section."""
    titles = [title for title in config if _normalize(title).replace("_", "") == "nanwatch"]
    if not titles:
        return None
    if len(titles) > 1:
        raise ValueError(f"the configuration has two sections for nanwatch, {titles[0]} and {titles[1]}: keep one")
    return titles[0]


def _warn_of_misspelt_sections(config: Any) -> None:
    for title in config:
        word = _normalize(title)
        if word.startswith("nan") and nearest(word[len("nan") :], ["watch"]):
            _warn_once(say("settings.unknown_section", name=title))


def _keywords_from_section(section: Mapping[Any, Any], source: str) -> dict[str, Any]:
    """Return the keywords that a section sets. A key with no value sets nothing."""
    keywords = {}
    for key, value in section.items():
        name = _normalize(key)
        if name not in TEXT_OPTIONS:
            raise ValueError(f"{source} is wrong: it has no option {key!r}{suggestion(name, TEXT_OPTIONS)}")
        if name in keywords:
            raise ValueError(f"{source} is wrong: it sets {name} twice")
        if value is not None:
            keywords[name] = _parse(name, value, source)
    return keywords


def _normalize(key: object) -> str:
    """Spell a YAML key as a keyword is spelt: "On-Fault" becomes "on_fault"."""
    return str(key).strip().lower().replace("-", "_")


def _parse(name: str, value: Any, source: str) -> Any:
    """Convert and check the value of one option. The error for a wrong value names `source`, where it was set."""
    kind = TEXT_OPTIONS[name].kind
    try:
        parsed = kind.parse(name, value)
        kind.check(name, parsed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} is wrong: {error}") from None
    return parsed


def _warn_once(message: str) -> None:
    if message not in _warnings_given:
        _warnings_given.add(message)
        warn(message)

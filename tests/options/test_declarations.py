"""Every option that is declared has its keyword, its flag, its variable and its YAML key."""

import argparse
import dataclasses
import inspect
import json
import pydoc
from pathlib import Path
from types import SimpleNamespace

import pytest

import nanwatch
from nanwatch.cli import main
from nanwatch.commands import run
from nanwatch.integrations.hapi import NanWatchCallback
from nanwatch.options import ACTIONS, DECLARATIONS, TEXT_OPTIONS, Choice, Count, Folder, Options, Patterns, Switch
from nanwatch.settings import FLAGS_VARIABLE, keywords_for
from tests.support import Net, python, write_script

every_option = pytest.mark.parametrize("declaration", DECLARATIONS, ids=lambda declaration: declaration.name)
every_text_option = pytest.mark.parametrize("name", TEXT_OPTIONS)

SAVE_THE_FLAGS = f"import os, pathlib; pathlib.Path('flags.json').write_text(os.environ['{FLAGS_VARIABLE}'])"


def example_for(name):
    """Return a text that a user could type for an option, and the value that it means. That is never the default."""
    declaration = TEXT_OPTIONS[name]
    kind = declaration.kind
    if isinstance(kind, Choice):
        words = kind.flag_arguments()["metavar"].split("|")
        other_words = [word for word in words if word != declaration.default]
        return other_words[-1].upper(), other_words[-1]
    examples = {
        Count: ("7", 7),
        Switch: ("off", False) if declaration.default else ("on", True),
        Folder: (str(Path.cwd()), Path.cwd()),
        Patterns: ("iou, *.Best", ("iou", "*.Best")),
    }
    return examples[type(kind)]


def value_in_a_watch(name, **keywords):
    with nanwatch.attach(Net(), **keywords) as watch:
        return getattr(watch.options, name)


@every_option
def test_the_signature_shows_the_default_that_attach_uses(declaration):
    parameter = inspect.signature(nanwatch.attach).parameters[declaration.name]
    assert parameter.kind is inspect.Parameter.KEYWORD_ONLY
    assert value_in_a_watch(declaration.name) == parameter.default
    assert value_in_a_watch(declaration.name, **{declaration.name: parameter.default}) == parameter.default


@every_option
def test_help_describes_it(declaration):
    text = pydoc.render_doc(nanwatch.attach, renderer=pydoc.plaintext)
    assert f"{declaration.name}: {declaration.help}" in text
    assert "**keywords" not in text


@every_option
def test_a_wrong_value_is_refused_by_name(declaration):
    with pytest.raises((TypeError, ValueError), match=f"^{declaration.name} must "):
        nanwatch.attach(Net(), **{declaration.name: object()})


@every_text_option
def test_it_has_a_keyword(name):
    _, value = example_for(name)
    assert value_in_a_watch(name, **{name: value}) == value


@every_text_option
def test_it_has_a_variable(name, monkeypatch):
    text, value = example_for(name)
    monkeypatch.setenv(f"NANWATCH_{name.upper()}", text)
    assert value_in_a_watch(name) == value


@every_text_option
def test_it_has_a_yaml_key(name):
    text, value = example_for(name)
    model = Net()
    model.cfg = {"NanWatch": {name: text}}
    with nanwatch.attach(model) as watch:
        assert getattr(watch.options, name) == value


@every_text_option
def test_it_has_a_flag(name, monkeypatch):
    text, value = example_for(name)
    words = name.replace("_", "-")
    flag = [f"--{words}", text]
    if value is False:
        flag = [f"--no-{words}"]
    elif value is True:
        flag = [f"--{words}"]
    assert main(["run", *flag, str(write_script(SAVE_THE_FLAGS))]) == 0

    flags = Path("flags.json").read_text()
    assert list(json.loads(flags)) == [name]
    monkeypatch.setenv(FLAGS_VARIABLE, flags)
    assert str(value_in_a_watch(name)) == str(value)  # a path travels as text


def test_an_option_for_code_only_has_no_flag_variable_or_yaml_key(monkeypatch, warned):
    with pytest.raises(SystemExit):
        main(["run", "--writer=log", "train.py"])
    with pytest.raises(ValueError, match="has no option 'writer'"):
        keywords_for({}, {"NanWatch": {"writer": "log"}})
    monkeypatch.setenv("NANWATCH_WRITER", "log")
    assert keywords_for({}) == {}
    assert "NANWATCH_WRITER" in warned()[0]


@pytest.mark.parametrize("off", ["0", "1"])
def test_an_unknown_keyword_is_named_with_the_nearest(off, monkeypatch):
    monkeypatch.setenv("NANWATCH_OFF", off)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'onfault'. Did you mean 'on_fault'\?"):
        nanwatch.attach(Net(), onfault="skip")


def test_a_direct_attach_and_a_callback_have_the_same_default_stop():
    assert value_in_a_watch("stop_at") == "auto"
    assert NanWatchCallback().options.stop_at == "auto"


def test_a_callable_that_returns_no_action_is_told_all_of_them():
    fault = SimpleNamespace(training=False)
    options = Options(on_eval_fault=lambda fault: None)
    with pytest.raises(ValueError, match="^the on_eval_fault callable must return") as error:
        options.action_for(fault)
    assert [action for action in ACTIONS if repr(action) not in str(error.value)] == []


def test_nanwatch_imports_without_docstrings():
    run = python("-OO", "-B", "-c", "import inspect, nanwatch; print(inspect.signature(nanwatch.attach))")
    assert "max_skips" in run.stdout, run.stderr


def test_a_switch_that_is_off_by_default_gets_a_flag_that_turns_it_on():
    parser = argparse.ArgumentParser()
    run._add_flag(parser, dataclasses.replace(TEXT_OPTIONS["rescue"], name="quiet", default=False))
    assert (parser.parse_args(["--quiet"]).quiet, parser.parse_args([]).quiet) == (True, None)


def test_an_unknown_flag_gets_the_usage_of_its_command(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["run", "--onfault", "train.py"])
    error = capsys.readouterr().err
    assert (stop.value.code, error.split()[:3]) == (2, ["usage:", "nanwatch", "run"])
    assert "unrecognized arguments: --onfault" in error

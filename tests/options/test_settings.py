"""Options from the environment and from a toolkit's YAML, as people type them."""

import contextlib

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.guard.history import History
from nanwatch.integrations.hapi import NanWatchCallback
from nanwatch.settings import keywords_for
from tests.support import Net, adam, batch, command, is_finite, train, write_script


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("ON_FAULT", " Skip\r", "skip"),
        ("ON_FAULT", "", "raise"),
        ("ON_EVAL_FAULT", "WARN", "warn"),
        ("MAX_SKIPS", "3", 3),
        ("RESCUE", "0", False),
        ("BUNDLE_DATA", "No", False),
        ("ALLOW", "iou, *.Best,", ("iou", "*.Best")),
        ("ALLOW", '["iou", "*.Best"]', ("iou", "*.Best")),
        ("ALLOW", "('iou', 'block[01].best')", ("iou", "block[01].best")),
        ("ALLOW", "[iou, block[01].best]", ("iou", "block[01].best")),
        ("ALLOW", "[ab].x [cd]", ("[ab].x", "[cd]")),
        ("ALLOW", "iou; best  low，high", ("iou", "best", "low", "high")),
        ("RESCUE", "'Off'", False),
        ("STOP_AT", "update", "update"),
    ],
)
def test_a_variable_sets_the_default(variable, text, value, monkeypatch):
    monkeypatch.setenv(f"NANWATCH_{variable}", text)
    with nanwatch.attach(Net()) as watch:
        assert getattr(watch.options, variable.lower()) == value
    assert getattr(NanWatchCallback().options, variable.lower()) == value


def test_a_keyword_wins_over_the_section_and_that_over_the_environment(monkeypatch):
    for variable, text in {"LEVEL": "op", "ON_FAULT": "warn", "MAX_SKIPS": "1"}.items():
        monkeypatch.setenv(f"NANWATCH_{variable}", text)
    config = {"nanwatch": {"On-Fault": "SKIP", "max_skips": 2}}
    assert keywords_for({"max_skips": 10}, config) == {"level": "op", "on_fault": "skip", "max_skips": 10}


@pytest.mark.parametrize(("section", "keywords"), [(True, {}), (None, {}), ("True", {}), (False, None), ("off", None)])
def test_a_section_may_be_true_or_false(section, keywords):
    assert keywords_for({}, {"epoch": 3, "NANWATCH": section}) == keywords


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"NanWatch": {"onfault": "skip"}}, "no option 'onfault'. Did you mean 'on_fault'"),
        ({"NanWatch": {"on_fault": "skipp"}}, "NanWatch section .* not 'skipp'. Did you mean 'skip'"),
        ({"NanWatch": {"rescue": "flase"}}, "Did you mean 'false'"),
        ({"NanWatch": {"allow": 3}}, "NanWatch section"),
        ({"NanWatch": {"level": "op", "LEVEL": "step"}}, "sets level twice"),
        ({"NanWatch": True, "nanwatch": False}, "two sections"),
    ],
)
def test_a_mistake_in_the_section_is_named(config, words):
    with pytest.raises(ValueError, match=words):
        keywords_for({}, config)


def test_a_mistake_in_the_environment_is_named(monkeypatch, warned):
    monkeypatch.setenv("NANWATCH_ONFAULT", "skip")
    nanwatch.attach(Net()).detach()
    assert "Did you mean NANWATCH_ON_FAULT?" in warned()[0]
    monkeypatch.setenv("NANWATCH_LEVEL", "layers")
    with pytest.raises(ValueError, match=r"NANWATCH_LEVEL is wrong.*Did you mean 'layer'"):
        nanwatch.attach(Net())


def test_off_makes_attach_and_the_callbacks_inert(monkeypatch):
    monkeypatch.setenv("NANWATCH_OFF", "1")
    model = Net()
    callback = NanWatchCallback()
    with nanwatch.attach(model) as watch:
        callback.start(model)
        train(model, adam(model), [batch(poison=np.nan)])
    assert watch.faults == []
    assert callback.faults == []
    assert not is_finite(model)
    assert not hasattr(paddle.save, "__wrapped__")


def test_off_makes_nanwatch_run_a_plain_run():
    script = write_script("import os; print('NANWATCH_OPTIONS' in os.environ)")
    run = command("run", script, env={"NANWATCH_OFF": "true"})
    assert run.stdout == "False\n"
    assert run.stderr == ""


@pytest.mark.parametrize(("text", "is_on"), [("true", True), (" YES ", True), ("on", True), ("off", False)])
def test_debug_takes_the_same_words_as_any_other_switch(text, is_on, monkeypatch, warned):
    monkeypatch.setenv("NANWATCH_DEBUG", text)
    monkeypatch.setattr(History, "end_row", lambda *args: 1 / 0)
    model = Net()
    if is_on:
        expectation = pytest.raises(ZeroDivisionError)
        warning_count = 0
    else:
        expectation = contextlib.nullcontext()
        warning_count = 1
    with expectation, nanwatch.attach(model):
        train(model, adam(model), [batch()])
    assert len(warned()) == warning_count


def test_a_switch_that_is_neither_on_nor_off_is_named(monkeypatch):
    monkeypatch.setenv("NANWATCH_DEBUG", "ture")
    with pytest.raises(ValueError, match="NANWATCH_DEBUG must be true or false.*Did you mean 'true'"):
        nanwatch.attach(Net())


def test_the_flags_of_run_hold_for_a_script_that_attaches():
    script = write_script("""
        import nanwatch, paddle
        options = nanwatch.attach(paddle.nn.Linear(1, 1), level="op", max_skips=3, allow="iou").options
        print(options.level, options.max_skips, options.rescue, options.bundle_data, options.allow)
    """)
    run = command("run", "--level", "step", "--no-rescue", "--no-bundle-data", "--allow", "low,high", script)
    assert run.stdout == "step 3 False False ('low', 'high', 'iou')\n", run.stderr
    assert "sets level to 'step', which overrides" in run.stderr

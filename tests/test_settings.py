"""Options from the environment and from a toolkit's YAML, as people type them."""

import numpy as np
import paddle
import pytest

import nanwatch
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
    model, callback = Net(), NanWatchCallback()
    with nanwatch.attach(model) as watch:
        callback.start(model)
        train(model, adam(model), [batch(poison=np.nan)])
    assert (watch.faults, callback.faults, is_finite(model)) == ([], [], False)
    assert not hasattr(paddle.save, "__wrapped__")


def test_off_makes_nanwatch_run_a_plain_run():
    script = write_script("import os; print('NANWATCH_OPTIONS' in os.environ)")
    run = command("run", script, env={"NANWATCH_OFF": "true"})
    assert (run.stdout, run.stderr) == ("False\n", "")

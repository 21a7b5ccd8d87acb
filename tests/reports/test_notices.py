"""A notice reaches stderr once, and nanwatch changes nothing in the user's `warnings` or `logging` for that."""

import logging
import warnings
from pathlib import Path

import pytest

import nanwatch
from nanwatch.report import notices
from tests.support import python

# It runs in a process of its own, because pytest replaces the printer of warnings and adds log handlers.
PROGRAM = """
import logging, warnings
from nanwatch.report import notices
{setup}
logging.getLogger("nanwatch").addHandler(logging.FileHandler("train.log"))
notices.warn("first")
notices.warn("throttled", is_printed=False)
notices.tell("last")
"""

SETUPS = [
    "",
    "warnings.simplefilter('always')",
    "warnings.simplefilter('ignore')",
    "warnings.simplefilter('error')",
    "warnings.formatwarning = lambda message, *where: str(message)",
    "logging.basicConfig()",
    "logging.captureWarnings(True)",
    "logging.basicConfig(); logging.captureWarnings(True)",
    "logging.getLogger('nanwatch').addHandler(logging.StreamHandler())",
]


@pytest.mark.parametrize("setup", SETUPS)
def test_each_line_is_printed_once_and_logged_once(setup):
    run = python("-c", PROGRAM.format(setup=setup))
    assert run.stderr.splitlines() == ["nanwatch: first", "nanwatch: last"]
    assert Path("train.log").read_text().splitlines() == ["first", "throttled", "last"]
    assert run.returncode == 0


TOOLKIT = """
import logging, sys
from nanwatch.report import notices
for name in ("ppdet.engine", "ppdet.data", "other"):
    toolkit = logging.getLogger(name)
    toolkit.propagate = False
    toolkit.addHandler(logging.StreamHandler(sys.stdout))
    toolkit.addHandler(logging.FileHandler(name.partition(".")[0] + ".log"))
logging.getLogger("nanwatch").setLevel(logging.INFO)
{setup}
notices.tell("news", logging.INFO)
notices.tell("report")
"""


@pytest.mark.parametrize(
    ("setup", "logged"),
    [
        ("", ["report"]),
        ("logging.getLogger('ppocr').addHandler(logging.FileHandler('/dev/stdout'))", ["report"]),
        ("logging.getLogger().addHandler(logging.FileHandler('ppdet.log'))", ["news", "report"]),
    ],
)
def test_a_toolkits_log_file_gets_each_warning_once(setup, logged):
    run = python("-c", TOOLKIT.format(setup=setup))
    assert (run.stdout, run.stderr.splitlines()) == ("", ["nanwatch: news", "nanwatch: report"])
    assert Path("ppdet.log").read_text().splitlines() == logged
    assert Path("other.log").read_text() == ""


def test_a_log_that_captures_warnings_gets_each_line_once():
    python("-c", PROGRAM.format(setup="logging.basicConfig(filename='root.log'); logging.captureWarnings(True)"))
    assert Path("root.log").read_text().splitlines() == [
        "WARNING:nanwatch:first",
        "WARNING:nanwatch:throttled",
        "WARNING:nanwatch:last",
    ]


def test_a_throttled_warning_is_still_collected(capfd):
    with pytest.warns(nanwatch.NanWatchWarning, match="nanwatch: throttled"):
        notices.warn("throttled", is_printed=False)
    assert capfd.readouterr().err == ""


def test_the_users_hook_is_called_with_the_warnings_module_unchanged(monkeypatch):
    seen = []

    def hook(message, *where):
        seen.append((str(message), warnings.formatwarning, warnings.showwarning, list(warnings.filters)))

    monkeypatch.setattr(warnings, "showwarning", hook)
    before = (warnings.formatwarning, hook, list(warnings.filters))
    notices.warn("look")
    assert seen == [("nanwatch: look", *before)]
    assert (warnings.formatwarning, warnings.showwarning, warnings.filters) == before


def test_the_users_handlers_are_left_alone(monkeypatch, capfd):
    root = logging.getLogger()
    on_stderr = logging.StreamHandler()
    seen = []

    class Observer(logging.Handler):
        def emit(self, record):
            seen.append((record.name, record.getMessage(), list(on_stderr.filters), list(root.handlers)))

    observer = Observer()
    monkeypatch.setattr(root, "handlers", [on_stderr, observer])
    notices.tell("look")
    assert seen == [("nanwatch", "look", [], [on_stderr, observer])]
    assert on_stderr.filters == []
    assert observer.filters == []
    assert capfd.readouterr().err == "nanwatch: look\n"


def test_the_loggers_level_filters_and_propagation_apply(monkeypatch, caplog):
    monkeypatch.setattr(notices.logger, "filters", [lambda record: record.getMessage() != "filtered"])
    notices.log(logging.WARNING, "kept")
    notices.log(logging.WARNING, "filtered")
    notices.log(logging.INFO, "below the level")
    monkeypatch.setattr(notices.logger, "propagate", False)
    notices.log(logging.WARNING, "not propagated")
    assert caplog.messages == ["kept"]

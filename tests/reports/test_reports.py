"""What the user reads: the console, the page, and `nanwatch report`."""

import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.cli import main
from nanwatch.report.console import Screen
from nanwatch.storage.journal import FORWARD, LAYER, MEASURED, PASS, STEP, Journal, RunInfo, read_journal
from tests.support import Apply, Net, adam, batch, fault_of, python, train

HOSTILE = "[bold red]<img src=x onerror=alert(1)>\x1b[2J'''\"\"\"\nprint('injected')#卷积"


def hostile_fault():
    paddle.seed(0)
    model = nn.Sequential(("first", nn.Linear(4, 4)), (HOSTILE, Apply(lambda x: paddle.log(x + 3))))
    return fault_of(model, lambda: train(model, adam(model), [batch(seed) * 0.1 for seed in range(5)] + [batch() * 9]))


def test_the_report_is_one_plain_screen_with_a_next_step(capfd):
    fault = fault_of(Net(lambda x: paddle.log(x - 100)))
    lines = capfd.readouterr().err.strip().splitlines()
    assert lines[0] == "NaN in forward, step 0: log in middle"
    assert f"test_reports.py:{fault.line}   fault = fault_of(" in lines[1]
    assert any(line.startswith("  Next: check the formula") for line in lines[:8])
    assert len(lines) <= 24
    assert "\x1b" not in "".join(lines)


def test_user_text_stays_text(monkeypatch):
    fault = hostile_fault()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    Screen(terminal).fault(fault)
    assert "[bold red]<img src=x onerror=alert(1)>\\x1b[2J" in terminal.getvalue()
    assert ("\x1b[1;31m" in terminal.getvalue(), "\x1b[2J" in terminal.getvalue()) == (True, False)
    lines = python(Path(fault.path, "repro.py")).stdout.splitlines()
    assert (len(lines), lines[-1]) == (3, "Reproduced")


def in_browser(page):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    options = [
        *quiet,
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    run = subprocess.run(
        [chromium, "--headless", *options, "--dump-dom", Path(page).absolute().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return run.stdout


def test_the_page_in_a_browser():
    hostile_fault()
    assert main(["report", "--html", "page.html"]) == 1
    assert not re.search(r"(href|src)=[\"']|url\(|@import|<script", Path("page.html").read_text())
    page = in_browser("page.html")
    assert ("<img" in page, "&lt;img src=x" in page, "paddle.log(x + 3)" in page) == (False, True, True)
    assert re.findall(r'<svg[^>]*aria-label="([^"]*)"', page) == [
        "where the non-finite values are",
        "loss, loss scale",
        "largest output, largest gradient",
        "largest output by layer and step",
        "largest gradient by layer and step",
    ]


def test_a_comparison_in_a_browser():
    nanwatch.compare(Net(), batch(), against="float64").to_html("page.html")
    page = in_browser("page.html")
    assert ("all is rounding" in page, page.count("<polyline")) == (True, 3)


def test_the_journal_holds_the_steps_numbers_and_keeps_its_size():
    model = Net(lambda x: x)
    optimizer = paddle.optimizer.SGD(0.0625, parameters=model.parameters())
    with nanwatch.attach(model, optimizer):
        (path,) = Path().rglob("*.journal")
        size = path.stat().st_size
        train(model, optimizer, [batch()] * 300)
        loss = -model(batch()).square().sum()
        loss.backward()
        journal = read_journal(path)
        assert path.stat().st_size == size
    row = journal.rows[-1]
    layers = journal.meta.layers
    assert journal.rows["step"].tolist() == list(range(46, 301))
    assert (row["loss"], row["learning_rate"]) == (loss.item(), 0.0625)
    assert row["peaks"][layers.index("first")] == model.first(batch()).abs().max().item()
    assert row["peaks"][len(layers) + layers.index("last")] == max(
        each.grad.abs().max().item() for each in model.last.parameters()
    )
    assert journal.meta.environment["paddle"] == paddle.__version__


def test_a_thousand_ranks_are_merged_with_the_first_death_first(capsys):
    Path("run").mkdir()
    for rank in range(1000):
        journal = Journal(RunInfo(["", "a"], "Net", rank, 1000, host="elsewhere"))
        journal.update_note(stack_file=f"rank{rank}.stack")
        journal.peaks[:] = np.ones(4, "float32")
        journal.flags[:] = bytes([MEASURED] * 4)
        journal.append(6, 1.0, 0.1, np.nan)
        journal.now[STEP] = 7
        journal.now[PASS] = FORWARD
        journal.now[LAYER] = 1
        journal.move_to(open(f"run/rank{rank}-0.journal", "w+b"))  # noqa: SIM115
        fatal = ""
        if rank == 617:
            fatal = "Fatal Python error: Floating point exception\n\n"
        Path(f"run/rank{rank}.stack").write_text(fatal + 'Current thread 0x1:\n  File "model.py", line 9 in forward\n')
    assert main(["report", "run"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["Rank 617 died of SIGFPE at step 7, in forward of Net > a", "  model.py:9 in forward"]
    assert len(lines) < 24
    assert "and 993 more: died of SIGTERM" in "".join(lines)


WITHOUT_PADDLE = "import sys; sys.modules['paddle'] = None; from nanwatch.cli import main; sys.exit(main())"


def test_the_newest_run_is_read_without_paddle():
    fault_of(Net(paddle.log))
    newest = fault_of(Net(paddle.sqrt))
    run = python("-c", WITHOUT_PADDLE, "report", "--json", "--html", "page.html")
    assert (run.returncode, json.loads(run.stdout)["faults"][0]["op"], Path("page.html").exists()) == (
        1,
        newest.op,
        True,
    )


def test_nanwatch_dir(monkeypatch):
    monkeypatch.setenv("NANWATCH_DIR", "elsewhere")
    assert "elsewhere" in fault_of(Net(paddle.log)).path
    assert (main(["report"]), os.listdir()) == (1, ["elsewhere"])

"""Real processes, for each way of dying."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nanwatch.report.postmortem import find_run, read_run
from tests.support import command, environment, python, write_script

TRAINING = """
    import ctypes, os, resource, signal, sys, time
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import numpy as np, paddle
    import paddle.nn.functional as F
    from paddle import nn

    class Inner(nn.Layer):
        def forward(self, x):
            if step == 20:
                {inside}
            return x

    model = nn.Sequential(("gru", nn.Linear(4, 4)), ("block", nn.Sequential(Inner())))
    optimizer = paddle.optimizer.SGD(1e-12, parameters=model.parameters())
    {before}
    for step in range(30):
        loss = model(paddle.ones([2, 4])).sum() * 2.0 ** max(0, step - 12)
        {after}
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    print("finished", sys.argv[1:], __name__)
"""
ATTACH = "import nanwatch; nanwatch.attach(model, optimizer)"
EMPTY_CTC = (
    'F.ctc_loss(paddle.ones([5, 1, 3]), paddle.zeros([1, 1], "int32"), paddle.to_tensor([0]), paddle.to_tensor([0]))'
)
DEATHS = {
    "SIGFPE": EMPTY_CTC,
    "SIGSEGV": "ctypes.string_at(0)",
    "SIGABRT": "os.abort()",
    "SIGTERM": "os.kill(os.getpid(), signal.SIGTERM); time.sleep(5)",
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
}


def script(inside="pass", before=ATTACH, after="pass"):
    return write_script(TRAINING.format(inside=inside, before=before, after=after))


def latest():
    return read_run(find_run(Path("nanwatch_runs")))


@pytest.mark.parametrize("name", DEATHS)
def test_a_signal(name):
    run = python(script(DEATHS[name]))
    assert run.returncode == -getattr(signal, name), run.stderr
    assert name == "SIGKILL" or "C++ Traceback" in run.stdout  # Paddle's own handler has run
    (rank,) = latest().ranks
    assert (rank.ending, rank.step, rank.running) == ("killed" if name == "SIGKILL" else name, 20, "forward")
    assert rank.layer_stack == ["Sequential", "block", "block.0"]
    assert ("train.py:18 (its last call" if name == "SIGKILL" else "train.py:11 in forward") in rank.site
    assert "the largest gradient (at its peak in `gru`)" in " ".join(rank.lead_up)
    report = command("report")
    assert (report.returncode, "at step 20, in forward of Sequential > block > block.0" in report.stdout) == (1, True)


@pytest.mark.parametrize("name", ["SIGFPE", "SIGKILL"])
def test_run_prints_the_report_and_dies_as_its_child_did(name):
    run = command("run", script(DEATHS[name], before="pass"))
    assert run.returncode == -getattr(signal, name)
    assert f"The run died of {name} at step 20" in run.stderr


def test_run_passes_sigterm_on():
    waiting = script("print('waiting', flush=True); time.sleep(60)", before="pass")
    with subprocess.Popen(
        [sys.executable, "-m", "nanwatch", "run", waiting],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(),
    ) as run:
        assert run.stdout.readline() == "waiting\n"
        assert latest().ranks[0].ending == "running"
        run.terminate()
        errors = run.communicate(timeout=60)[1]
    assert (run.returncode, "died of SIGTERM" in errors) == (-signal.SIGTERM, True)


HANDLER = "signal.signal(signal.SIGTERM, lambda *_: (print('handled'), os._exit(7)))"


@pytest.mark.parametrize(
    "before", [f"{HANDLER}; {ATTACH}", f"import nanwatch; watch = nanwatch.attach(model); {HANDLER}; watch.detach()"]
)
def test_the_users_handler_still_runs(before):
    run = python(script(DEATHS["SIGTERM"], before))
    assert (run.returncode, run.stdout) == (7, "handled\n")


def test_an_exception_keeps_its_traceback_and_is_followed_by_the_post_mortem():
    run = python(script("raise KeyError('mine')"))
    traceback, _, postmortem = run.stderr.partition("nanwatch post-mortem")
    assert (run.returncode, traceback.rstrip().endswith("KeyError: 'mine'")) == (1, True)
    assert "raised KeyError: 'mine' at step 20, in forward of Sequential > block > block.0" in postmortem
    assert latest().faults == []


@pytest.mark.parametrize(
    ("inside", "after", "status"),
    [
        ("x = paddle.log(x - 99)", "assert np.isfinite(loss.item())", 1),
        ("x = paddle.log(x - 99)", "np.isfinite(loss.item()) or sys.exit(3)", 3),
        ("x = paddle.log(x - 99); assert not x.isnan().any()", "pass", 1),
    ],
)
def test_the_users_own_check_gets_a_diagnosis(inside, after, status):
    run = python(script(inside, after=after))
    assert (run.returncode, "NaN in forward, step 20: log in block.0" in run.stderr) == (status, True), run.stderr


WITH_BLOCK = """
    import sys, paddle, nanwatch
    model = paddle.nn.Linear(2, 2)
    try:
        with nanwatch.attach(model):
            model(paddle.ones([1, 2])).sum().backward()
            raise KeyError
    except KeyError:
        if sys.argv[1] == "uncaught":
            raise
"""


@pytest.mark.parametrize("uncaught", [False, True])
def test_only_an_exception_that_ends_the_program_leaves_a_post_mortem(uncaught):
    run = python(write_script(WITH_BLOCK), "uncaught" if uncaught else "caught")
    assert ("post-mortem" in run.stderr, os.path.exists("nanwatch_runs"), run.returncode) == (
        uncaught,
        uncaught,
        uncaught,
    )


def test_run_leaves_a_healthy_script_alone():
    run = command("run", "--level", "step", script(before="pass"), "--level", "x")
    assert (run.returncode, run.stdout, os.listdir()) == (0, "finished ['--level', 'x'] __main__\n", ["train.py"])


@pytest.mark.parametrize("before", ["pass", "model.forward(paddle.ones([2, 4])) if (step := 0) == 0 else 0", ATTACH])
def test_run_stops_a_script_that_was_not_edited(before):
    run = command("run", script("x = paddle.log(x - 99)", before))
    assert (run.returncode, "NonFiniteError: NaN in forward, step 20: log in block.0" in run.stderr) == (1, True), (
        run.stderr
    )


def test_run_takes_a_policy_and_a_folder():
    run = command("run", "--on-fault", "skip", "--out-dir", "out", script("x = paddle.log(x - 99)", "pass"))
    assert run.returncode == 0
    assert [fault["action"] for fault in json.loads(command("report", "out", "--json").stdout)["faults"]] == ["skip"]


def test_two_jobs_that_share_a_folder_do_not_mix():
    names = [
        write_script(TRAINING.format(inside=DEATHS[name], before=ATTACH, after="pass"), f"{name}.py")
        for name in ("SIGABRT", "SIGSEGV")
    ]
    for job in [subprocess.Popen([sys.executable, name], stderr=subprocess.DEVNULL) for name in names]:
        job.wait(120)
    endings = [[rank.ending for rank in read_run(folder).ranks] for folder in Path("nanwatch_runs").iterdir()]
    assert sorted(endings) == [["SIGABRT"], ["SIGSEGV"]]


QUIET_SCRIPTS = {
    "no model": ("paddle.ones([2]).sum()", "nothing was watched"),
    "evaluation": ("with paddle.no_grad(): spoiled(paddle.ones([2]))", "holds NaN or Inf in bias"),
    "export": ("paddle.jit.save(spoiled, 'out', [paddle.static.InputSpec([2])])", "holds NaN or Inf in bias"),
    "conversion": ("paddle.save(spoiled.state_dict(), 'out')", "being saved with NaN or Inf in bias"),
}


@pytest.mark.parametrize("name", QUIET_SCRIPTS)
def test_run_says_what_it_could_not_watch(name):
    work, words = QUIET_SCRIPTS[name]
    start = "import paddle; spoiled = paddle.nn.Linear(2, 2); spoiled.bias.set_value(paddle.ones([2]) * float('nan'))"
    run = command("run", write_script(f"{start}\n{work}"))
    assert (run.returncode, words in run.stderr, os.path.exists("nanwatch_runs")) == (0, True, False), run.stderr


STATIC_GRAPH = """
    import sys, paddle
    paddle.jit.save(paddle.nn.Linear(2, 2), "exported", [paddle.static.InputSpec([2])])
    paddle.enable_static()
    result = paddle.ones([2]) * 2
    for number in range(2):
        print(f"run {number}", file=sys.stderr, flush=True)
        paddle.static.Executor().run(fetch_list=[result])
"""


def test_static_graph_mode_is_said_once_at_the_first_run():
    run = command("run", write_script(STATIC_GRAPH))
    lines = [line for line in run.stderr.splitlines() if line.startswith(("run ", "nanwatch"))]
    assert (run.returncode, lines[0], lines[2:]) == (0, "run 0", ["run 1"]), run.stderr
    assert "FLAGS_check_nan_inf" in lines[1]


UNUSUAL = """
    import multiprocessing, sys, paddle

    class Functional(paddle.nn.Linear):
        def forward(self, x):
            return paddle.sqrt(x @ self.weight * sign).sum()

    def train():
        global model
        model = Functional(2, 2, paddle.nn.initializer.Constant(1))

        def calling(x):
            return model(x)

        loss = {loss}
        loss(paddle.ones([1, 2])).backward()
        paddle.optimizer.SGD(0.1, parameters=model.parameters()).step()

    sign = int(sys.argv[1])
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("loss", ["model", "model.forward", "paddle.jit.to_static(calling, full_graph=True)"])
def test_run_watches_a_forked_child_however_it_calls_its_model(loss):
    healthy = command("run", write_script(UNUSUAL.format(loss=loss)), 1)
    assert (healthy.returncode, "nanwatch" in healthy.stderr, os.path.exists("nanwatch_runs")) == (0, False, False)
    faulty = command("run", "train.py", -1)
    assert (faulty.returncode, "NaN in forward, step 0: sqrt" in faulty.stderr) == (1, True), faulty.stderr

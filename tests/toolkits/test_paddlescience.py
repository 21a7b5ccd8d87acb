import importlib.util
import re
from pathlib import Path

import pytest

from tests.support import command, python, write_script

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ppsci"), reason="needs paddlesci")
JOB = Path(__file__).with_name("sci_job.py")


def test_attach_takes_the_solver():
    script = write_script("""
        from tests.toolkits.sci_job import solver_for
        import nanwatch
        solver = solver_for(4)
        with nanwatch.attach(solver, on_fault="skip") as watch:
            solver.train()
        print([(fault.op, fault.action, fault.position) for fault in watch.faults])
    """)
    run = python(script)
    assert run.stdout.splitlines()[-1:] == ["[('sqrt', 'skip', {'epoch': 2, 'iteration': 2})]"], run.stderr[-3000:]


def test_the_solvers_counters_under_nanwatch_run_and_after_a_resume():
    stopped = command("run", JOB, 3).stderr
    assert "step 2 (epoch 2, iteration 1): sqrt" in stopped, stopped[-3000:]
    (prefix,) = re.findall(r"checkpoint_path=(\S+)", stopped)
    assert "step 3 (epoch 3, iteration 2): sqrt" in command("run", JOB, 4, prefix).stderr

"""Small training programs, most modelled on public bug reports. Their EXPECT lines are model-labelled."""

import os
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest

import nanwatch
from tests.support import CASES, is_finite, load_case, python, state

HEALTHY = [path for path in CASES if path.name.startswith("healthy")]
FAULTY = [path for path in CASES if path not in HEALTHY]
levels = pytest.mark.parametrize("level", ["step", "layer", "op"])


def attach(model, optimizer, with_optimizer, **options):
    if with_optimizer:
        return nanwatch.attach(model, optimizer, **options)
    return nanwatch.attach(model, **options)


def stop(case, with_optimizer, **options):
    """Train a faulty case until it is stopped, and return its model and the fault."""
    model, optimizer = case["build"]()
    with pytest.raises(nanwatch.NonFiniteError) as caught, attach(model, optimizer, with_optimizer, **options):
        case["train"](model, optimizer)
    return model, caught.value.fault


@levels
@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_healthy(path, level, capfd):
    if "sparse" in path.name and os.environ.get("RIG_GPU_KERNELS"):
        pytest.skip("sparse gradients go wrong where their kernels fall back to the CPU")
    case = load_case(path)
    model, optimizer = case["build"]()
    expected = case["train"](model, optimizer), state(model, optimizer), paddle.rand([2]).tolist(), np.random.rand()
    capfd.readouterr()
    for with_optimizer in (False, True):
        model, optimizer = case["build"]()
        with attach(model, optimizer, with_optimizer, level=level) as watch:
            losses = case["train"](model, optimizer)
        assert (losses, state(model, optimizer), paddle.rand([2]).tolist(), np.random.rand()) == expected
        assert (watch.faults, watch.step) == ([], case.get("STEPS", 8))
    assert capfd.readouterr().err == ""
    assert os.listdir() == []


@levels
@pytest.mark.parametrize("path", FAULTY, ids=lambda path: path.stem)
def test_faulty(path, level, warned):
    case = load_case(path)
    expect = case["EXPECT"]
    phases = set(np.atleast_1d(expect["phase"]))
    model, fault = stop(case, "optimizer" in phases, level=level)
    assert len(warned()) == path.name.startswith(("divergence", "stateful"))
    assert fault.step == expect["step"]
    assert fault.phase in phases
    if not phases & {"input", "optimizer"}:
        assert fault.layer == expect["layer"]
    claims_to_be_intact = "as they were before this step" in fault.state
    assert claims_to_be_intact == expect.get("intact", fault.phase not in ("parameter", "optimizer"))
    if claims_to_be_intact:
        assert is_finite(model)
    if expect["op"]:
        assert fault.op in expect["op"]
        assert fault.file == str(path)
        assert "<- culprit" in path.read_text().splitlines()[fault.line - 1]
        assert fault.inputs
        assert fault.verdict in ("math", "precision")


RUN_ALL = """
import runpy, sys
for script in sys.argv[1:]:
    sys.argv = [script]
    runpy.run_path(script, run_name="__main__")
assert "nanwatch" not in sys.modules
"""


def test_every_op_level_case_has_a_repro_that_works_in_a_fresh_process(warned):
    scripts = []
    for path in FAULTY:
        case = runpy.run_path(str(path))
        if case["EXPECT"]["op"] and paddle.__version__.startswith(case.get("PADDLE", "")):
            scripts.append(Path(stop(case, False)[1].path, "repro.py"))
    warned()
    run = python("-c", RUN_ALL, *scripts)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("\nReproduced") == len(scripts) >= 18, run.stdout
    assert max(len(script.read_text().splitlines()) for script in scripts) < 60


@pytest.mark.parametrize("numbering", ["resumed", "in each epoch"])
@pytest.mark.parametrize(
    "name", ["divergence_from", "stateful_relu", "ddpm_schedule", "nan_weight_in", "class_weights"]
)
def test_the_cause_does_not_depend_on_how_the_program_numbers_its_steps(name, numbering, warned):
    case = load_case(next(path for path in FAULTY if path.name.startswith(name)))
    expected = stop(case, False)[1].cause
    model, optimizer = case["build"]()
    clear_grad = optimizer.clear_grad

    def clear_and_renumber(*args):
        clear_grad(*args)
        if numbering == "in each epoch":
            watch.step %= 4

    optimizer.clear_grad = clear_and_renumber
    with pytest.raises(nanwatch.NonFiniteError) as caught, nanwatch.attach(model) as watch:
        watch.step = 5000
        case["train"](model, optimizer)
    assert (caught.value.fault.cause.kind, caught.value.fault.cause.op) == (expected.kind, expected.op)
    warned()

"""The choice of core, and what only the compiled one can get wrong. The rest of the suite runs on each in turn."""

import contextlib
import gc
import shutil
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.native import compiled
from tests.support import ROOT, Apply, Net, adam, batch, command, python, train

CALLS = 200
needs_compiled = pytest.mark.skipif(compiled is None, reason="the Python core is in use")


@pytest.mark.parametrize("core", ["python", pytest.param("native", marks=needs_compiled)])
def test_doctor_names_the_core(core):
    assert f'"core": "{core}' in command("doctor", "--json", env={"NANWATCH_CORE": core}).stdout


def test_an_unknown_core_is_refused():
    script = "import nanwatch, paddle; nanwatch.attach(paddle.nn.Linear(1, 1))"
    assert "NANWATCH_CORE must be 'python' or 'native'" in python("-c", script, env={"NANWATCH_CORE": "c"}).stderr


@needs_compiled
def test_without_a_compiler_the_wheel_is_built_all_the_same():
    for name in ("setup.py", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "nanwatch", "nanwatch", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    run = python("-c", "from setuptools import build_meta; build_meta.build_wheel('.')", env={"CC": "no-compiler"})
    assert run.returncode == 0, run.stderr
    names = zipfile.ZipFile(next(Path().glob("*.whl"))).namelist()
    assert "nanwatch/api.py" in names
    assert not [name for name in names if name.endswith(".so")]


def odd_outputs(h):
    """Each takes another way through the layer handler and the queue."""
    for _ in range(CALLS):
        for value in (h.T, h.astype("int32"), h.astype("float64"), (h, h * np.nan), None, paddle.zeros([0]), h * 1):
            odd_outputs.layer(value)
        with contextlib.suppress(ZeroDivisionError):
            odd_outputs.failing(h)
    return h.scale_(1.0)


@needs_compiled
def test_no_reference_is_lost_or_kept():
    model, inputs = Net(odd_outputs, norm=True), batch()
    model.layer = odd_outputs.layer = Apply(lambda value: value)
    model.failing = odd_outputs.failing = Apply(lambda value: 1 / 0)
    optimizer = adam(model)
    watched = [inputs, True, False, None, *model.parameters(), *model.sublayers()]

    def counts_after(steps):
        train(model, optimizer, [inputs] * steps)
        gc.collect()
        return np.array([*map(sys.getrefcount, watched)]), tracemalloc.get_traced_memory()[0]

    with nanwatch.attach(model, allow=["layer"]):
        counts_after(30)
        tracemalloc.start()
        try:
            (before, early), (after, late) = counts_after(5), counts_after(40)
        finally:
            tracemalloc.stop()
    assert np.abs(after - before).max() < 10 * CALLS
    assert late - early < 40 * CALLS * 12  # the smallest object takes 24 bytes

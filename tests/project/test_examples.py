import importlib.util
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, python

# What each needs (any one of them), and what it prints.
EXAMPLES = {
    "digits.py": (["sklearn"], "The model survived the stop"),
    "rollback.py": (["sklearn"], "With rollbacks ("),
    "compare_reciprocal.py": (["paddle"], "Amplifier: reciprocal"),
    "compare_rounding.py": (["paddle"], "Next:"),
    "with_hapi.py": (["paddle"], "Skipped 2 of 16 batches."),
    "with_paddlets.py": (["paddlets"], "the model still predicts"),
    "with_trainer.py": (["paddleformers", "paddlenlp"], "'global step': 2"),
    "with_paddleclas.py": (["paddleclas"], None),
}


def run_example(name, *arguments, **keywords):
    if not any(map(importlib.util.find_spec, EXAMPLES[name][0])):
        pytest.skip(f"needs {EXAMPLES[name][0][0]}")
    return python(ROOT / "examples" / name, *arguments, **keywords)


def test_none_is_left_out():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == set(EXAMPLES)


@pytest.mark.parametrize("name", [name for name, (_, expected) in EXAMPLES.items() if expected])
def test_example(name):
    run = run_example(name)
    assert (run.returncode, EXAMPLES[name][1] in run.stdout) == (0, True), run.stderr


def test_example_with_paddleclas():
    """It needs a checkout of PaddleClas, so the stand-in Engine takes that place."""
    for folder in ("engine", "utils"):
        Path("ppcls", folder).mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "toolkits" / "clas_engine.py", "ppcls/engine/engine.py")
    Path("ppcls/__init__.py").touch()
    Path("ppcls/utils/config.py").write_text(
        "get_config = lambda *_, **__: type('Config', (dict,), {})(bad_pixel=[1, 1])"
    )
    run = run_example("with_paddleclas.py", "config.yaml", env={"PYTHONPATH": str(Path.cwd())})
    assert "NonFiniteError: NaN in the input, step 1 (epoch 1" in run.stderr

import json
import os
import stat
from pathlib import Path

import numpy as np
import paddle
import pytest

from nanwatch.cli import main
from nanwatch.framework.ops import find_op
from tests.support import Net, batch, fault_of


def replay(capsys, *arguments):
    capsys.readouterr()
    status = main(["replay", *arguments, "--json"])
    output = capsys.readouterr()
    if output.out:
        return status, json.loads(output.out)
    return status, output.err


@pytest.mark.parametrize(
    ("function", "verdict"),
    [(lambda x: paddle.exp(x * 0 + 100), "precision"), (lambda x: x + paddle.sqrt(x - x.detach()), "math")],
)
def test_replay_gives_the_verdict_and_never_runs_the_script(function, verdict, capsys):
    bundle = fault_of(Net(function)).path
    Path(bundle, "repro.py").write_text("open('ran', 'w')")
    status, result = replay(capsys, bundle)
    assert (status, result["verdict"], Path("ran").exists()) == (1, verdict, False)


def test_a_bundle_is_private_and_holds_the_batch_with_no_pickle():
    bundle = Path(fault_of(Net(paddle.log)).path)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in bundle.iterdir()}
    assert modes == dict.fromkeys(
        ["report.json", "bundle.json", "data.npz", "batch.npz", "output.npz", "repro.py"], 0o600
    )
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o700
    assert (np.load(bundle / "batch.npz", allow_pickle=False)["x"] == batch().numpy()).all()


def test_the_users_data_can_be_left_out(capsys):
    model = Net(paddle.log)
    bundle = Path(fault_of(model, bundle_data=False).path)
    real = model.first(batch()).numpy()
    stored = np.load(bundle / "data.npz")["input0"]
    assert not (bundle / "batch.npz").exists()
    assert set(stored.ravel()) & set(real.ravel()) <= {real.min(), real.max(), np.abs(real).min()}
    assert replay(capsys, str(bundle))[1]["verdict"] == "math"


def test_the_size_cap(capsys):
    fault = fault_of(Net(paddle.log), bundle_limit=10)
    assert sorted(os.listdir(fault.path)) == ["bundle.json", "report.json"]
    status, result = replay(capsys, fault.path)
    assert (status, "bundle_limit" in result["reason"], "bundle_limit" in fault.notes[-1]) == (2, True, True)


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        *(
            ("_C_ops", name)
            for name in ("read_file", "run_program", "_run_custom_op", "print", "core", "all_reduce", "__loader__")
        ),
        *(("_legacy_C_ops", name) for name in ("save_combine", "load_combine", "py_func", "c_allreduce_sum")),
        *(("Tensor", name) for name in ("__reduce_ex__", "__class__", "_register_grad_hook")),
        ("os", "system"),
    ],
)
def test_a_file_can_name_nothing_but_arithmetic(owner, attribute):
    assert find_op(owner, attribute) is None
    assert find_op("_C_ops", "log").name == "log"


def test_a_bundle_that_names_something_else_is_refused(capsys):
    bundle = fault_of(Net(paddle.log)).path
    manifest = json.loads(Path(bundle, "bundle.json").read_text())
    manifest["call"].update(attribute="read_file", args={"tuple": ["secrets"]})
    Path(bundle, "bundle.json").write_text(json.dumps(manifest))
    status, result = replay(capsys, bundle)
    assert (status, "is not an op that" in result["reason"]) == (2, True)


def test_a_device_that_does_not_exist(capsys):
    status, message = replay(capsys, fault_of(Net(paddle.log)).path, "--device", "abacus")
    assert (status, "there is no device 'abacus' here" in message) == (2, True)

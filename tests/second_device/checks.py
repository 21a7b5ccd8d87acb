"""Tests that need a second device. tests/second_device/test_second_device.py builds the plug-in and runs them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import nanwatch
from nanwatch.framework.execution_state import current_execution_state
from tests.support import Net, adam, assert_blames, batch, command, fault_of, on_second_device, python, state, train

pytestmark = on_second_device
NO_PLUGIN = {"CUSTOM_DEVICE_ROOT": ""}


def stretch(x):
    """Use the op whose forward kernel is wrong on the second device."""
    return F.interpolate(x[:, :2].unsqueeze(1), size=[4], mode="linear", data_format="NCW").squeeze(1)  # culprit


def squash(x):
    """Use the op whose backward kernel is wrong on the second device."""
    return F.softsign(x)  # culprit


@pytest.mark.parametrize("level", ["step", "layer", "op"])
@pytest.mark.parametrize(
    ("function", "op", "phase", "verdict", "specific"),
    [
        (stretch, "linear_interp", "forward", "device", True),
        (squash, "softsign", "backward", "device", True),
        (lambda x: paddle.log(x - 100), "log", "forward", "math", False),  # culprit
        (lambda x: paddle.exp(x * 0 + 100), "exp", "forward", "precision", False),  # culprit
        (lambda x: (x * 1e6).astype("float16").astype("float32"), "cast", "forward", "precision", False),  # culprit
    ],
)
def test_verdicts(function, op, phase, verdict, specific, level):
    model = Net(function, norm=True)
    before = state(model)
    fault = fault_of(model, level=level)
    assert_blames(fault, op, phase=phase)
    assert fault.verdict == verdict
    assert fault.device_specific == specific
    assert fault.device == "faultydev:0"
    assert state(model) == before


def test_a_healthy_run_is_unchanged():
    def run(watched):
        model = Net(F.dropout, norm=True)
        optimizer = adam(model)
        if watched:
            watch = nanwatch.attach(model, optimizer)
        train(model, optimizer, map(batch, range(4)))
        if watched:
            watch.detach()
        return state(model, optimizer)

    assert run(watched=True) == run(watched=False)


def test_a_wrong_kernel_is_found_though_the_fault_does_not_repeat():
    calls = []

    def stale_once(x):
        calls.append(1)
        stretched = stretch(x)
        if len(calls) == 1:
            return stretched
        return stretched.clip(-1, 1)

    fault = fault_of(Net(stale_once))
    assert_blames(fault, "linear_interp")
    assert fault.verdict == "device"
    assert "did not reproduce" in fault.notes[0]


@pytest.mark.parametrize("function", [stretch, squash])
def test_a_device_bundle_here_and_on_a_machine_without_the_device(function):
    bundle = fault_of(Net(function)).path

    here = command("replay", bundle, "--json")
    assert here.returncode == 1
    assert json.loads(here.stdout)["verdict"] == "device"

    elsewhere = command("replay", bundle, "--json", env=NO_PLUGIN)
    assert elsewhere.returncode == 0
    assert json.loads(elsewhere.stdout)["recorded_verdict"] == "device"

    assert python(Path(bundle, "repro.py")).stdout.endswith("cpu: 0 NaN, 0 Inf\nReproduced\n")


def test_each_op_of_a_loss_is_replayed_in_its_own_precision_mode():
    model = Net()

    def run():
        outputs = paddle.concat([model(batch()) * 1e9])  # fits float32
        with paddle.amp.auto_cast(custom_white_list=["concat"]):
            with paddle.amp.auto_cast(custom_black_list=["concat"]):
                outputs = paddle.concat([outputs])
            outputs = paddle.concat([outputs])  # culprit
        paddle.concat([outputs.astype("float32")]).sum().backward()

    fault = fault_of(model, run)
    assert "# culprit" in fault.source, fault.reason
    assert fault.verdict == "precision"


def test_the_remembered_precision_mode_is_each_threads_own_and_ends_with_the_watch():
    def level():
        amp = current_execution_state().amp
        if amp is None:
            return None
        return amp.level.name

    def levels():
        """Return the level in this thread, and that in another."""
        with ThreadPoolExecutor(1) as pool:
            return [level(), pool.submit(level).result()]

    for _ in range(2):
        with nanwatch.attach(Net()), paddle.amp.auto_cast():
            assert levels() == ["O1", None]
        assert levels() == [None, None]
        with paddle.amp.auto_cast(level="O2"):
            assert levels() == ["O2", None]
        assert levels() == [None, None]


def scaled_steps(model, scaler, count):
    """Train for `count` steps with a GradScaler, and return its last loss scale."""
    optimizer = paddle.optimizer.SGD(1e-9, parameters=model.parameters())
    with paddle.amp.auto_cast():  # a dynamic scaler turns itself off unless float16 has been entered
        pass
    for _ in range(count):
        loss = model(batch()).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    return scaler.state_dict()["scale"].item()


@pytest.fixture
def make_scaler(monkeypatch):
    """Give a function that makes a GradScaler which lowers its scale at each overflow."""
    # GradScaler.update calls float() on a tensor of shape [1], which NumPy 2.4 refuses.
    monkeypatch.setattr(paddle.Tensor, "__float__", lambda tensor: float(tensor.item()))

    def make(scale, **keywords):
        return paddle.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1, **keywords)

    return make


def test_overflow_that_the_scaler_skips_is_silent(make_scaler):
    plain = Net(lambda x: x * 1000)
    model = Net(lambda x: x * 1000)
    expected_scale = scaled_steps(plain, make_scaler(2.0**126), 30)
    assert expected_scale < 2.0**110
    with nanwatch.attach(model) as watch:
        assert scaled_steps(model, make_scaler(2.0**126), 30) == expected_scale
    assert watch.faults == []
    assert state(model) == state(plain)


@pytest.mark.parametrize(("dynamic", "words"), [(True, "scale has dropped"), (False, "skipped 17 updates in a row")])
def test_overflow_that_no_scale_cures_is_diagnosed(make_scaler, dynamic, words):
    model = Net(lambda x: x + paddle.sqrt(x - x.detach()))  # culprit

    def run():
        scaled_steps(model, make_scaler(2.0**10, use_dynamic_loss_scaling=dynamic), 40)

    fault = fault_of(model, run)
    assert_blames(fault, "sqrt", phase="backward")
    assert words in " ".join(fault.notes)


def test_a_scaler_does_not_excuse_a_bad_loss(make_scaler):
    model = Net(lambda x: paddle.exp(x * 0 + 100))  # culprit
    fault = fault_of(model, lambda: scaled_steps(model, make_scaler(2.0**10), 3))
    assert fault.step == 0


def test_doctor():
    run = command("doctor", "--json")
    wrong = {op for op, result in json.loads(run.stdout)["ops"].items() if result != "ok"}
    assert run.returncode == 1
    assert wrong == {"linear_interp", "softsign"}


def test_compare_finds_both_wrong_kernels():
    model = Net(lambda x: stretch(squash(x)).clip(-9, 9) + squash(x))
    result = nanwatch.compare(model, batch())
    assert {(op.op, op.phase, op.cause) for op in result.origins} == {
        ("linear_interp", "forward", "kernel"),
        ("softsign", "backward", "kernel"),
    }
    assert (result.origin.op, result.origin.layer, result.origin.file) == ("linear_interp", "middle", __file__)
    assert "Reproduced" in python(Path(result.path, "repro.py")).stdout


def test_dropout_is_no_origin():
    assert nanwatch.compare(Net(F.dropout, norm=True), batch()).origin is None


def test_record_here_and_compare_on_a_machine_without_the_device():
    nanwatch.record("step.rec", Net(squash), batch(), loss=paddle.mean)
    run = command("compare", "step.rec", "--json", "--html", "page.html", env=NO_PLUGIN)
    result = json.loads(run.stdout)
    assert run.returncode == 1
    assert (result["origin"]["op"], result["origin"]["phase"]) == ("softsign", "backward")
    assert result["environment"]["device"] == ["faultydev:0", "cpu"]
    assert "starts at softsign (backward) in middle" in Path("page.html").read_text()
    assert np.isfinite(result["ops"][0]["made"])


def test_a_writer_gets_the_loss_scale_and_unscaled_gradients():
    class Writer(dict):
        def add_scalar(self, tag, value, step):
            self[tag] = value

    model = Net()
    writer = Writer()
    scaler = paddle.amp.GradScaler(init_loss_scaling=64)
    with nanwatch.attach(model, writer=writer):
        scaler.scale(model(batch()).sum()).backward()
    largest = max(weight.grad.abs().max().item() for weight in model.parameters())
    assert writer["nanwatch/loss_scale"] == 64
    assert writer["nanwatch/largest_gradient"] == pytest.approx(largest / 64)

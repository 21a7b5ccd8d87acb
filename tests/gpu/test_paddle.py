"""nanwatch on Paddle's GPU tensors.

Some tests need a wheel whose kernels can be switched off: RIG_GPU_KERNELS lists those that stay on the GPU, where a
wheel with no code for the card silently fails to run them. They skip elsewhere.
"""

import json
import os
import runpy

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.scan import launcher
from nanwatch.scan.choose import sheet_for
from nanwatch.scan.cuda import CudaSheet
from tests.support import ROOT, Net, adam, batch, command, fault_of, python, state, tensor, train, write_script

pytestmark = pytest.mark.skipif(not paddle.get_device().startswith("gpu"), reason="no GPU")
KERNELS = os.environ.get("RIG_GPU_KERNELS")
switchable = pytest.mark.skipif(not KERNELS, reason="needs a wheel whose kernels can be switched off")


def test_gpu_tensors_get_the_fused_kernel():
    sheet = sheet_for(batch())
    before = launcher.tally["launches"]
    sheet.add_floats([batch(seed) for seed in range(160)] + [batch(poison=np.inf)])
    assert isinstance(sheet, CudaSheet)
    assert sheet.read().bad == {160: (0, 1, 0)}
    assert launcher.tally["launches"] - before == 1


def test_a_healthy_step_waits_at_most_once():
    model = Net(norm=True)
    optimizer = adam(model)
    with nanwatch.attach(model, optimizer):
        train(model, optimizer, [batch()])
        before = launcher.tally["waits"]
        train(model, optimizer, [batch(seed) for seed in range(10)])
        assert launcher.tally["waits"] - before <= 10


def test_running_statistics_are_put_back():
    model = Net(norm=True)
    train(model, adam(model), [batch()])
    before = state(model)
    assert fault_of(model, lambda: model(batch(poison=np.nan)).sum().backward()).phase == "input"
    assert state(model) == before


def test_a_convolution_scanned_behind_its_batch_norm_is_still_blamed():
    model = nn.Sequential(nn.Conv2D(1, 8, 3, bias_attr=False), nn.BatchNorm2D(8))
    model[0].weight.set_value(np.ones((8, 1, 3, 3), "float32"))

    def run():
        for value in (1, 1, 1, 3e38):
            model(tensor(np.random.RandomState(0).uniform(0.5, 1, (4, 1, 258, 258)) * value)).mean().backward()

    fault = fault_of(model, run)
    assert (fault.step, fault.layer, fault.op, fault.verdict) == (3, "0", "conv2d", "precision")


def half_model(weight):
    model = nn.Sequential(nn.Linear(8, 8, bias_attr=False), nn.Linear(8, 8, bias_attr=False))
    for layer in model:
        layer.weight.set_value(np.full((8, 8), weight, "float32"))
    return model


def scaled_steps(model, count, loss=lambda y: (y * y).mean(), **amp):
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    if amp.get("level") == "O2":
        paddle.amp.decorate(model, level="O2", dtype=amp.get("dtype", "float16"))
    scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**24, decr_every_n_nan_or_inf=1)
    for _ in range(count):
        with paddle.amp.auto_cast(**amp):
            y = model(tensor(np.ones((16, 8))))
        scaler.scale(loss(y.astype("float32"))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(False)
    return scaler.state_dict()["scale"].item()


def test_float16_overflow_that_the_scaler_skips_is_silent():
    model = half_model(0.1)
    with nanwatch.attach(model) as watch:
        assert scaled_steps(model, 16) < 2.0**24
    assert watch.faults == []


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_float16_forward_overflow_names_the_op_to_keep_in_float32(level):
    model = half_model(100)
    with pytest.raises(
        nanwatch.NonFiniteError, match='custom_black_list={"matmul", "matmul_v2"}'
    ) as stop, nanwatch.attach(model):
        scaled_steps(model, 1, level=level)
    fault = stop.value.fault
    assert (fault.layer, fault.op, fault.verdict, fault.amp) == ("1", "matmul", "precision", f"{level} float16")
    assert "Reproduced" in python(os.path.join(fault.path, "repro.py")).stdout


def test_the_advised_black_list_cures_the_overflow():
    model = half_model(100)
    with nanwatch.attach(model) as watch:
        scaled_steps(model, 1, custom_black_list={"matmul", "matmul_v2"})
    assert watch.faults == []


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_bfloat16_overflow(level):
    model = half_model(1e20)
    fault = fault_of(model, lambda: scaled_steps(model, 1, level=level, dtype="bfloat16"))
    assert (fault.layer, fault.op, fault.verdict, fault.amp) == ("1", "matmul", "precision", f"{level} bfloat16")


def test_a_collapsing_scale_is_diagnosed():
    model = half_model(0.1)
    fault = fault_of(model, lambda: scaled_steps(model, 40, loss=lambda y: (y - y.detach()).sqrt().mean()))
    assert (fault.op, fault.phase) == ("sqrt", "backward")
    assert "collapsed" in " ".join(fault.notes)


FORECASTER = """
    import numpy as np, paddle, nanwatch
    import paddle.nn.functional as F

    class Forecaster(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.knots = paddle.nn.Linear(48, 24)

        def forward(self, past):
            theta = self.knots(past).unsqueeze(1)
            return F.interpolate(theta, size=[96], mode="linear", data_format="NCW")

    model = Forecaster()
    past, future = paddle.randn([64, 48]), paddle.randn([64, 1, 96])
    nanwatch.attach(model)
    stale = [paddle.to_tensor(np.full((64, 96), np.nan, "float32")) for _ in range(64)]
    del stale
    F.mse_loss(model(past), future).backward()
"""


@switchable
def test_a_kernel_that_does_not_run_is_a_device_fault():
    run = python(write_script(FORECASTER), env={"RIG_GPU_KERNELS": f"{KERNELS},linear_interp"})
    (fault,) = json.loads(command("report", "--json").stdout)["faults"]
    assert (fault["op"], fault["verdict"]) == ("linear_interp", "device"), run.stderr
    assert "F.interpolate" in fault["source"]
    assert "no kernels" in fault["findings"][0]


@switchable
def test_a_wheel_without_kernels_for_the_card():
    env = {"RIG_GPU_KERNELS": "all"}
    doctor = command("doctor", env=env)
    assert doctor.returncode == 1
    assert "no kernels for the NVIDIA" in doctor.stdout
    assert "does not run" in doctor.stdout
    attach = python("-c", "import paddle, nanwatch; nanwatch.attach(paddle.nn.Linear(2, 2))", env=env)
    assert "no kernels for the NVIDIA" in attach.stderr


def compare_example(name, **keywords):
    return nanwatch.compare(*runpy.run_path(str(ROOT / "examples" / name))["build"](), **keywords)


def test_reciprocal_amplifies_and_nothing_is_broken():
    result = compare_example("compare_reciprocal.py", loss=paddle.sum)
    assert result.amplifiers[0].op == "reciprocal"
    assert [op.op for op in result.origins if op.cause == "kernel"] == []


def test_tf32_is_recognised():
    if paddle.device.cuda.get_device_capability()[0] < 8:
        pytest.skip("this card has no TF32")
    result = compare_example("compare_rounding.py")
    assert (result.origin.op, result.origin.layer, result.origin.cause) == ("matmul", "hidden", "tf32")
    assert result.amplifiers[0].op == "round"
    assert "NVIDIA_TF32_OVERRIDE=0" in str(result)
    run = python(ROOT / "examples" / "compare_rounding.py", env={"NVIDIA_TF32_OVERRIDE": "0"})
    assert "all is rounding" in run.stdout, run.stdout + run.stderr

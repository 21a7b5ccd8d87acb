"""Real mixed precision: a small transformer under `auto_cast` and a `GradScaler`, on the plug-in's 16-bit kernels."""

import re
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from nanwatch.core.arrays import Array
from nanwatch.core.calls import DType, Input, OpCall
from nanwatch.guard import lifecycle
from nanwatch.guard.exit import tracebacks
from nanwatch.replay.rerun import rerun_as_reference
from tests.support import Apply, fault_of, on_second_device, state, tensor

pytestmark = on_second_device
WIDTH = 8
levels = pytest.mark.parametrize("level", ["O1", "O2"])
MODES = [("O1", "float16"), ("O2", "float16")]
if paddle.__version__ >= "3":  # Paddle 2.6 allows bfloat16 on no plug-in
    MODES.append(("O2", "bfloat16"))
modes = pytest.mark.parametrize(("level", "dtype"), MODES)


@pytest.fixture(autouse=True)
def lift_paddles_limits(monkeypatch):
    # GradScaler.update calls float() on a tensor of shape [1], which NumPy 2.4 refuses.
    monkeypatch.setattr(paddle.Tensor, "__float__", lambda tensor: float(tensor.item()))
    # Paddle allows bfloat16 only on the plug-ins that it knows by name.
    auto_cast = sys.modules["paddle.amp.auto_cast"]
    monkeypatch.setattr(auto_cast, "_is_custom_device_bfloat16_supported", lambda: True, raising=False)


class Job:
    """Trains a transformer in mixed precision, as Paddle's docs show it."""

    def __init__(self, level, dtype="float16", rate=0.01, middle=None, scale=2.0**18, **lists):
        with paddle.utils.unique_name.guard():
            encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, activation="gelu", normalize_before=True)
            self.model = nn.Sequential(nn.Linear(4, WIDTH), encoder, middle or nn.Identity(), nn.Linear(WIDTH, 2))
        for seed, weight in enumerate(self.model.parameters()):
            if len(weight.shape) == 2:
                weight.set_value(np.random.RandomState(seed).normal(0, 0.3, weight.shape).astype("float32"))
        self.optimizer = paddle.optimizer.AdamW(rate, parameters=self.model.parameters())
        if level == "O2":
            paddle.amp.decorate(self.model, self.optimizer, level=level, dtype=dtype)
        self.amp = {"level": level, "dtype": dtype, **lists}
        with paddle.amp.auto_cast(**self.amp):  # a scaler asks which type was used last
            pass
        self.scaler = paddle.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1)

    def step(self, seed, factor=1.0):
        x = np.random.RandomState(seed).randn(3, 5, 4)
        inputs = x.copy()
        inputs[1] *= factor
        with paddle.amp.auto_cast(**self.amp):
            output = self.model(tensor(inputs))
        loss = F.mse_loss(output.astype("float32"), tensor(np.sin(x[..., :2])))
        self.scaler.scale(loss).backward()
        with paddle.utils.unique_name.guard():  # so that the optimizer's state has the same keys in each job
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.clear_grad()
        return loss.item()

    def train(self, seeds):
        return [self.step(seed) for seed in seeds]

    def state(self):
        masters = self.optimizer.state_dict().get("master_weights", {})
        return state(self.model, self.optimizer) + [master.numpy().tobytes() for master in masters.values()]

    def scale(self):
        return self.scaler.state_dict()["scale"].item()


@modes
def test_a_healthy_run_is_unchanged(level, dtype):
    plain = Job(level, dtype)
    job = Job(level, dtype)
    expected = plain.train(range(10))
    with nanwatch.attach(job.model) as watch:
        assert job.train(range(10)) == expected
    assert (watch.faults, job.state()) == ([], plain.state())
    assert expected[-1] < expected[0]
    with paddle.amp.auto_cast(**job.amp):
        assert paddle.matmul(tensor(np.ones((1, 4))), job.model[0].weight).dtype == getattr(paddle, dtype)
    if dtype == "float16":
        assert job.scale() < 2.0**18  # the scaler has skipped real overflows


@levels
def test_an_overflow_of_float16_is_blamed_on_precision(level):
    job = Job(level, scale=64.0)
    job.train(range(3))
    job.model[3].weight.set_value(np.full((WIDTH, 2), 3e4, job.model[3].weight.numpy().dtype))
    before = job.state()
    fault = fault_of(job.model, lambda: job.step(3))
    assert (fault.op, fault.layer, fault.verdict, fault.amp) == ("matmul", "3", "precision", f"{level} float16")
    assert job.state() == before


@modes
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_bad_maths_is_not_blamed_on_the_type_or_the_device(level, dtype, phase):
    functions = {"forward": lambda x: paddle.sqrt(-1 - x * x), "backward": lambda x: x + paddle.sqrt(x - x.detach())}
    job = Job(level, dtype, middle=Apply(functions[phase]), scale=4.0)
    fault = fault_of(job.model, lambda: job.train(range(10)))
    assert (fault.op, fault.layer, fault.phase, fault.verdict) == ("sqrt", "2", phase, "math")


def test_a_sum_that_overflows_on_the_device_is_no_fault_of_the_device():
    """The CPU's own float16 sum may stall, or round down, and so stay finite."""
    model = Apply(lambda x: x.astype("float16").sum())
    model.eval()
    fault = fault_of(model, lambda: model(tensor(np.ones(70_000))))
    assert (fault.op, fault.verdict) == ("sum", "precision")


def test_a_cast_is_judged_by_rounding_to_the_nearest_value():
    """Paddle 2.6's CPU turns every value above 65,504 into Inf. A device does so only from 65,520."""
    call = OpCall(
        "cast", "_C_ops", "cast", (Input(0), DType("float16")), {}, [Array(np.float32([65510]), "float32")], [False]
    )
    assert rerun_as_reference(call).outputs[0].data.tolist() == [65504]


@modes
def test_a_skip_leaves_the_weights_moments_and_masters_of_a_twin(level, dtype, warned):
    twin = Job(level, dtype, scale=64.0)
    twin.train([0, 1, 3, 4])
    job = Job(level, dtype, scale=64.0)
    with nanwatch.attach(job.model, on_fault="skip") as watch:
        job.train([0, 1])
        job.step(2, factor=np.nan)
        job.train([3, 4])
    assert ([(fault.phase, fault.samples[0].position) for fault in watch.faults], len(warned())) == ([("input", 1)], 1)
    assert job.state() == twin.state()


def diverge(job, states, until=list):
    """Train with a rate that is far too high from step 18, and keep the state from before each step."""
    for step in range(34):
        states.append((job.state(), job.scaler.state_dict().get("scale")))
        if step == 18:
            job.optimizer.set_lr(20.0)
        job.step(step)
        if until():
            return


@modes
def test_a_rollback_restores_the_weights_moments_masters_and_loss_scale(level, dtype, warned):
    job = Job(level, dtype)
    states = []
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        diverge(job, states, until=lambda: watch.faults)
        (fault,) = watch.faults
        assert (fault.action, fault.rollback.step) == ("rollback", 16)
        assert (job.state(), job.scaler.state_dict().get("scale")) == states[16]
        job.optimizer.set_lr(0.01)
        assert max(job.train(range(5))) < 0.5
    warned()


@levels
def test_a_rollback_to_the_start_restores_masters_that_were_made_later(level, warned):
    job = Job(level, rate=300.0, scale=64.0)
    twin = Job(level, rate=0.005, scale=64.0)
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        diverge(job, [], until=lambda: watch.faults)
        job.optimizer.set_lr(0.01)
        assert job.train(range(4)) == twin.train(range(4))
    assert (watch.faults[0].rollback.step, job.state()) == (0, twin.state())
    warned()


def resumed_after(error, job, monkeypatch, capfd):
    """Let the error end the run, and load the rescue into a new job with the code that is printed."""
    monkeypatch.setattr(tracebacks, "uncaught_exception", lambda: error)
    lifecycle.at_exit()
    (code,) = re.findall("To resume: (.*)", capfd.readouterr().err)
    resumed = Job(**job.amp, scale=64.0)
    resumed.step(0)
    exec(code, {"paddle": paddle, "model": resumed.model, "optimizer": resumed.optimizer})
    return resumed


@modes
def test_the_rescue_resumes_with_its_master_weights(level, dtype, monkeypatch, capfd):
    job = Job(level, dtype, scale=64.0)
    nanwatch.attach(job.model)
    job.train(range(2))
    before = job.state()
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        job.step(2, factor=np.nan)
    assert resumed_after(stop.value, job, monkeypatch, capfd).state() == before


@levels
def test_the_rescue_after_a_divergence_in_float16_is_from_before_it(level, monkeypatch, capfd, warned):
    job = Job(level, scale=64.0)
    states = []
    nanwatch.attach(job.model)
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        diverge(job, states)
    warned()
    assert resumed_after(stop.value, job, monkeypatch, capfd).state() == states[16][0]


@levels
def test_the_audit_predicts_the_loss_scale_of_real_mixed_precision(level):
    x = np.random.RandomState(0).randn(3, 5, 4)

    def loss(output):
        return F.mse_loss(output.astype("float32"), tensor(np.sin(x[..., :2])))

    predicted = nanwatch.audit(Job("O1").model, tensor(x), loss=loss, level=level).max_loss_scale
    for scale, next_scale in [(predicted, predicted), (2 * predicted, predicted)]:
        job = Job(level, scale=float(scale))
        job.step(0)
        assert job.scale() == next_scale


@levels
def test_the_audit_predicts_the_layer_that_really_overflows(level):
    def with_large_weight(job):
        weight = job.model[1].linear2.weight
        weight.set_value(np.full(weight.shape, 3e4, weight.numpy().dtype))
        return job

    x = tensor(np.random.RandomState(0).randn(3, 5, 4))
    predicted = nanwatch.audit(with_large_weight(Job("O1")).model, x, level=level).overflows[0]
    job = with_large_weight(Job(level, scale=1.0))
    assert (predicted.layer, fault_of(job.model, lambda: job.step(0)).layer) == ("1.linear2", "1.linear2")

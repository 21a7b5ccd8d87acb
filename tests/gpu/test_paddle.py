"""Tests nanwatch on Paddle's GPU tensors.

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
from nanwatch.capture.record import ScanGroup, Scans, TensorRole
from nanwatch.framework.tensors import checked_device, place_key
from nanwatch.scan import launcher
from nanwatch.scan.choose import scan_now, scanner_for
from nanwatch.scan.cuda import CudaScanner
from tests.support import ROOT, Net, adam, batch, command, fault_of, python, state, tensor, train, write_script

pytestmark = pytest.mark.skipif(not paddle.get_device().startswith("gpu"), reason="no GPU")
KERNELS = os.environ.get("RIG_GPU_KERNELS")
switchable = pytest.mark.skipif(not KERNELS, reason="needs a wheel whose kernels can be switched off")


def test_gpu_tensors_get_the_fused_kernel():
    scanner = scanner_for(batch())
    before = launcher.counters["launches"]
    scanner.add_all([batch(seed) for seed in range(160)] + [batch(poison=np.inf)])
    assert isinstance(scanner, CudaScanner)
    assert scanner.read().bad == {160: (0, 1, 0)}
    scanner.close()
    assert launcher.counters["launches"] - before == 2  # the scan, and the one that sends its results


def test_pinned_memory_is_read_at_once_on_the_host():
    """The program may fill it again before a kernel would get to it."""
    scanner = scanner_for(batch())
    pinned = batch(poison=np.nan).pin_memory()
    scanner.add_all([pinned])
    assert list(scanner._others) == [place_key(pinned)]
    assert scanner.read().bad == {0: (1, 0, 0)}
    scanner.close()


def test_each_tensor_is_read_on_its_own_device():
    whole = tensor([[1, 2], [3, np.inf], [np.nan, -6]])
    mixed = [whole, whole.cpu(), whole.pin_memory(), whole[1:], whole.cpu()[2:], whole.pin_memory(), whole[:1]]
    assert list(map(place_key, mixed)) == [str(each.place) for each in mixed]
    for tensors in (mixed, mixed[1:], mixed[2:]):
        readings = scan_now(tensors)
        arrays = [each.numpy() for each in tensors]
        assert readings.peaks == [np.abs(each[np.isfinite(each)]).max() for each in arrays]
        assert sorted(readings.bad) == [index for index, each in enumerate(arrays) if not np.isfinite(each).all()]


def test_a_healthy_step_waits_only_after_backward_and_before_the_update():
    model = Net(norm=True)
    optimizer = adam(model)
    with nanwatch.attach(model, optimizer, stop_at="backward"):
        train(model, optimizer, [batch()])
        before = launcher.counters["waits"]
        train(model, optimizer, [batch(seed) for seed in range(10)])
        assert launcher.counters["waits"] - before <= 20


def test_running_statistics_are_put_back():
    model = Net(norm=True)
    train(model, adam(model), [batch()])
    before = state(model)
    assert fault_of(model, lambda: model(batch(poison=np.nan)).sum().backward()).phase == "input"
    assert state(model) == before


def test_a_convolution_scanned_behind_its_batch_norm_is_still_blamed():
    model = nn.Sequential(nn.Conv2D(1, 8, 3, bias_attr=False), nn.BatchNorm2D(8))
    assert CudaScanner.max_pending_elements < 17 * 8 * 256 * 256  # so the convolution's output is a large one
    model[0].weight.set_value(np.ones((8, 1, 3, 3), "float32"))

    def run():
        for value in (1, 1, 1, 3e38):
            model(tensor(np.random.RandomState(0).uniform(0.5, 1, (17, 1, 258, 258)) * value)).mean().backward()

    fault = fault_of(model, run)
    assert (fault.step, fault.layer, fault.op, fault.verdict) == (3, "0", "conv2d", "precision")


@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_a_layer_scanned_behind_the_next_linear_is_still_blamed(culprit):
    model = nn.Sequential(*(nn.Linear(8, 8, bias_attr=False) for _ in range(4)))
    inputs = tensor(np.full((CudaScanner.max_pending_elements // 8 + 1, 8), 2))

    def run():
        for value in (1, 1, 1, 3e38):
            for index, layer in enumerate(model):
                factor = value if index == culprit else 1
                layer.weight.set_value(np.eye(8, dtype="float32") * np.float32(factor))
            model(inputs).backward(inputs)

    fault = fault_of(model, run)
    assert (fault.step, fault.layer, fault.op) == (3, str(culprit), "matmul")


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


# Under O2 the weights' own gradients are float16, and overflow wherever the op runs.
@pytest.mark.parametrize(("level", "float32_fixes_it"), [("O1", True), ("O2", False)])
def test_float16_forward_overflow_names_the_op_to_keep_in_float32(level, float32_fixes_it):
    model = half_model(100)
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model):
        scaled_steps(model, 1, level=level)
    assert ('custom_black_list={"matmul", "matmul_v2"}' in str(stop.value.fault)) == float32_fixes_it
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
    assert "loss scale has dropped" in " ".join(fault.notes)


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
    nanwatch.attach(model, stop_at="backward")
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


def busy_stack():
    """Build a model whose backward keeps the card busy for far longer than the host needs to issue an update."""
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias_attr=False) for _ in range(4)))
    for layer in model:
        layer.weight.set_value(np.eye(1024, dtype="float32"))
    return model, paddle.optimizer.AdamW(1e-6, parameters=model.parameters())


def busy_steps(model, optimizer, seeds):
    for seed in seeds:
        model(seeds[0]).backward(seed)
        optimizer.step()
        optimizer.clear_grad(False)


def collect_backups(monkeypatch):
    """Return a list that gets the result of each later call of `save_if_bad`."""
    backups = []
    save_if_bad = CudaScanner.save_if_bad

    def save_and_collect(*args):
        backups.append(save_if_bad(*args))
        return backups[-1]

    monkeypatch.setattr(CudaScanner, "save_if_bad", save_and_collect)
    return backups


def test_a_late_stop_leaves_the_weights_and_moments_of_a_twin(monkeypatch):
    values = np.random.RandomState(0).rand(1 << 17, 1024).astype("float32")
    good = paddle.to_tensor(values)
    values[5, 5] = np.nan
    bad = paddle.to_tensor(values)
    backups = collect_backups(monkeypatch)
    job = busy_stack()
    twin = busy_stack()
    busy_steps(*twin, [good] * 3)
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(job[0], stop_at="update"):
        busy_steps(*job, [good, good, good, bad])
    assert stop.value.fault.step == 3
    assert backups and backups[-1] is not None
    assert state(*job) == state(*twin)


def test_a_late_stop_waits_once_and_takes_back_an_update_from_a_poisoned_moment(monkeypatch):
    good = paddle.to_tensor(np.random.RandomState(0).rand(1 << 17, 1024).astype("float32"))
    backups = collect_backups(monkeypatch)
    model, optimizer = busy_stack()
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model, stop_at="update"):
        busy_steps(model, optimizer, [good] * 3)
        waits = launcher.counters["waits"]
        busy_steps(model, optimizer, [good])
        waits = launcher.counters["waits"] - waits
        before = state(model)
        moments = list(optimizer._accumulators["moment1"].values())
        moments[0].set_value(np.full((1024, 1024), np.nan, "float32"))
        busy_steps(model, optimizer, [good])
    assert stop.value.fault.phase == "parameter"
    assert waits <= 1
    assert backups[-1] is not None
    assert state(model) == before


OWN_CHECK = """
    import numpy as np, paddle
    from tests.support import Net, adam, batch

    model = Net()
    optimizer = adam(model)
    for step in range(4):
        loss = model(batch(poison=np.nan if step == 3 else None)).sum()
        loss.backward()
        print("backward", step, flush=True)
        assert np.isfinite(float(loss)) if READS else True, "the script's own check"
        optimizer.step()
        optimizer.clear_grad()
"""


@pytest.mark.parametrize("reads", [False, True])
def test_run_stops_late_and_still_ahead_of_the_scripts_own_check(reads):
    run = command("run", write_script(OWN_CHECK.replace("READS", str(reads))))
    assert "backward 3" in run.stdout
    assert "NonFiniteError" in run.stderr
    assert "AssertionError" not in run.stderr


STREAMS = """
    import numpy as np, paddle, nanwatch

    model = paddle.nn.Sequential(*(paddle.nn.Linear(8, 8, bias_attr=False) for _ in range(2)))
    inputs, side = paddle.to_tensor(np.ones((1 << 22, 8), "float32")), paddle.device.Stream()
    model[0].weight.set_value(np.ones((8, 8), "float32"))
    nanwatch.attach(model, stop_at="backward")
    for value in (1, 1, 3e38):
        model[1].weight.set_value(np.full((8, 8), value, "float32"))
        with paddle.device.stream_guard(side):
            output = model(inputs)
        side.synchronize()
        with paddle.device.stream_guard(side):
            output.backward(inputs)
"""


def test_outputs_made_on_another_stream_are_scanned():
    """It runs in its own process: Paddle 2.6 leaves cuBLAS for good on the stream where it is first used."""
    assert "Inf in forward, step 2: matmul in 1" in python(write_script(STREAMS)).stderr


GRAPH = """
    import numpy as np, paddle, nanwatch
    from paddle.device.cuda.graphs import CUDAGraph

    model = paddle.nn.Linear(8, 8, bias_attr=False)
    x = paddle.to_tensor(np.ones((4, 8), "float32"))
    nanwatch.attach(model, stop_at="backward")
    model(x).backward(x)
    expected, graph = model(x).numpy(), CUDAGraph()
    graph.capture_begin()
    y = model(x)
    graph.capture_end()
    graph.replay()
    assert (y.numpy() == expected).all()
    print("replayed")
    model(paddle.to_tensor(np.full((4, 8), np.nan, "float32"))).backward(x)
"""


def test_a_graph_is_captured_untouched_and_the_watch_goes_on():
    run = python(write_script(GRAPH))
    assert "replayed" in run.stdout, run.stderr
    assert "NonFiniteError" in run.stderr


@pytest.mark.parametrize("poison", [None, np.nan])
def test_the_flag_that_ranks_vote_with_stays_on_the_card(poison):
    scans = Scans([ScanGroup(TensorRole.LOSS, [batch(), batch(poison=poison)])])
    waits = launcher.counters["waits"]
    assert scans.flag().numpy().tolist() == [poison is not None]
    assert launcher.counters["waits"] == waits
    scans.discard()


@pytest.mark.parametrize("name", ["gpu", "gpu:0", "CUDA:0"])
def test_each_name_of_the_card(name):
    assert checked_device(name) == "gpu:0"
    with pytest.raises(ValueError, match="choose from cpu, gpu:0"):
        checked_device("gpu:99")


def test_the_commands_take_the_card():
    paddle.set_device("cpu")
    try:
        bundle = fault_of(Net(paddle.log)).path
        nanwatch.record("step.rec", nn.Linear(4, 4), batch())
    finally:
        paddle.set_device("gpu")
    assert json.loads(command("replay", bundle, "--device", "gpu", "--json").stdout)["device"] == "gpu:0"
    assert json.loads(command("compare", "step.rec", "--against", "gpu:0", "--json").stdout)["ops"]
    assert json.loads(command("doctor", "--device", "gpu", "--json").stdout)["environment"]["device"] == "gpu:0"

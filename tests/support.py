"""What many tests share."""

import atexit
import ctypes
import functools
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch

ROOT = Path(__file__).parent.parent
CASES = sorted((ROOT / "tests" / "corpora" / "programs").glob("*.py"))
# A wheel with no code for the card runs only the kernels that RIG_GPU_KERNELS lists, and computes others on the CPU.
needs_all_kernels = pytest.mark.skipif("RIG_GPU_KERNELS" in os.environ, reason="this wheel lacks the card's kernels")


class Apply(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(nn.Layer):
    """A Linear, then `function` in a layer named "middle", then another Linear."""

    def __init__(self, function=paddle.tanh, norm=False):
        super().__init__()
        paddle.seed(0)
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1D(4) if norm else nn.Identity()
        self.middle = Apply(function)
        self.last = nn.Linear(4, 2)

    def forward(self, x, *extra):
        return self.last(self.middle(self.norm(self.first(x)), *extra))


def tensor(values, dtype="float32"):
    return paddle.to_tensor(np.asarray(values, dtype))


def batch(seed=0, poison=None):
    values = np.random.RandomState(seed).randn(6, 4)
    if poison is not None:
        values[2, 1] = poison
    return tensor(values)


def adam(model, rate=0.01):
    return paddle.optimizer.Adam(rate, parameters=model.parameters())


def enabled_scaler(scale):
    """Paddle turns a GradScaler off on the CPU, unless it takes the place for a GPU."""
    grad_scaler = paddle.amp.grad_scaler
    grad_scaler.amp_global_state().amp_dtype = "float16"
    with mock.patch.object(grad_scaler, "_dygraph_tracer", mock.MagicMock()):
        scaler = paddle.amp.GradScaler(init_loss_scaling=scale, use_dynamic_loss_scaling=False)
    assert scaler.is_enable()
    return scaler


def with_first(tensor, value):
    """Its values in NumPy, with another first element."""
    values = tensor.numpy().copy()
    values.flat[0] = value
    return values


def write_to_memory(tensor, value):
    """As a C++ extension or another library writes."""
    ctypes.c_float.from_address(tensor.data_ptr()).value = value


@paddle.no_grad()
def write_to_a_view(tensor, value):
    tensor.reshape([-1])[:1].zero_().add_(paddle.full([1], value))


# Ways to set the first element of a float32 tensor on the CPU.
WRITES = {
    "memory": write_to_memory,
    "set_value": lambda tensor, value: tensor.set_value(with_first(tensor, value)),
    "get_tensor": lambda tensor, value: tensor.get_tensor().set(with_first(tensor, value), paddle.CPUPlace()),
    "detach": lambda tensor, value: tensor.detach().copy_(paddle.to_tensor(with_first(tensor, value)), True),
    "view": write_to_a_view,
}


def train(model, optimizer, batches):
    for inputs in batches:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def state(model, optimizer=None):
    values = list(model.state_dict().values())
    values += [value for value in optimizer.state_dict().values() if paddle.is_tensor(value)] if optimizer else []
    return [value.numpy().tobytes() for value in values]


def is_finite(model):
    return all(np.isfinite(value.numpy()).all() for value in model.state_dict().values())


def fault_of(model, run=None, optimizer=None, **options):
    """The fault that stops `run`, which by default is one step on an ordinary batch."""
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model, optimizer, **options):
        run() if run else model(batch()).sum().backward()
    return stop.value.fault


def warn_but_refuse_saves(fault):
    return "raise" if fault.harm.startswith("a save") else "warn"


def assert_blames(fault, op, layer="middle", phase="forward"):
    assert (fault.op, fault.layer, fault.phase) == (op, layer, phase), fault.reason
    assert "# culprit" in fault.source


def session_in_use():
    from nanwatch.guard import lifecycle

    return lifecycle.session().program


def load_case(path):
    case = runpy.run_path(str(path))
    if not paddle.__version__.startswith(case.get("PADDLE", "")):
        pytest.skip("this Paddle raises an error of its own")
    return case


def environment(extra=None):
    """Scripts can import this module."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **(extra or {})}


def python(*args, env=None, timeout=240, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(env), timeout=timeout, **options)


def on_one_core(number):
    """A `preexec_fn` for a process that uses a plug-in device.

    Paddle starts and joins a thread for each copy to or from one. On a busy machine that takes several times as long
    if the thread may be put on another core.
    """
    cores = sorted(os.sched_getaffinity(0))
    return functools.partial(os.sched_setaffinity, 0, {cores[number % len(cores)]})


def command(*args, **kwargs):
    return python("-m", "nanwatch", *args, **kwargs)


def write_script(text, name="train.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name


@functools.lru_cache(maxsize=None)
def second_device():
    """The environment in which Paddle's default device is a plug-in with two wrong kernels."""
    if paddle.is_compiled_with_cuda():
        pytest.skip("the plug-in is built against the CPU wheel")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["sh", ROOT / "tests" / "second_device" / "build.sh", sys.executable, folder], check=True)
    # The plug-in has no `contiguous` kernel, which strided views need.
    return {"CUSTOM_DEVICE_ROOT": folder, "FLAGS_use_stride_kernel": "0"}


def run_on_second_device(*tests):
    """A plug-in is loaded when Paddle is imported, so its tests need a process of their own."""
    options = ["-q", "-p", "no:cacheprovider", "--tb=short"]
    run = python("-m", "pytest", *options, *tests, env=second_device(), preexec_fn=on_one_core(os.getpid()))
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert "skipped" not in run.stdout.splitlines()[-1]


needs_paddle_3_3 = pytest.mark.skipif(paddle.__version__ < "3.3", reason="this API came with Paddle 3.3")
on_second_device = pytest.mark.skipif(
    paddle.get_device() != "faultydev:0", reason="run by a test that loads the plug-in"
)

"""A healthy step on the CPU, at each level and with hand-written hooks."""

import collections
import contextlib
import ctypes
import functools
import math
import time

import numpy as np
import paddle

import nanwatch
from benchmarks import workloads
from benchmarks.abreast import run_abreast
from benchmarks.timing import print_overheads, spread
from nanwatch.capture.recorder import Recorder
from nanwatch.framework.patches import Patches
from nanwatch.framework.tensors import gradients_of
from nanwatch.guard.checks.backward import BackwardCheck
from nanwatch.guard.history import History
from nanwatch.guard.session import Session
from nanwatch.guard.update import Update


@contextlib.contextmanager
def isfinite_hooks(model):
    def check(value):
        if not paddle.isfinite(value).all():
            raise FloatingPointError

    def after_forward(layer, inputs, output):
        check(output[0] if isinstance(output, tuple) else output)

    hooks = [layer.register_forward_post_hook(after_forward) for layer in model.sublayers() if not layer.sublayers()]
    hooks += [parameter.register_hook(check) for parameter in model.parameters() if not parameter.stop_gradient]
    yield
    for hook in hooks:
        hook.remove()


@contextlib.contextmanager
def bare_reads(model, optimizer):
    """The reading alone: one NumPy pass over each gradient before the update, and each weight after it."""
    parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]

    def read(tensors):
        for tensor in tensors:
            np.frombuffer((ctypes.c_int32 * math.prod(tensor.shape)).from_address(tensor.data_ptr()), "i4").max()

    def around(update):
        read(gradients_of(parameters))
        update()
        read(parameters)

    optimizer.step = functools.partial(around, optimizer.step)
    yield


PARTS = {
    "gradients and checks": [(BackwardCheck, "seal"), (Session, "run_check")],
    "updated weights": [(Update, "seal_checks_of_written")],
    "tape and saved state": [(Recorder, name) for name in ("_begin_op", "_begin_call", "_finish_call", "_join")],
    "journal": [(History, "_fill_cells"), (History, "end_row")],
}


def profile(model, step, steps):
    """Where the overhead goes: the time inside each part, over the rest of a watched step."""
    spent, patches, running = collections.Counter(), Patches(), [None]

    def timed(part, method, *args, **kwargs):
        running.append(part)
        start = time.perf_counter()
        result = method(*args, **kwargs)
        seconds = time.perf_counter() - start
        spent[running.pop()] += seconds
        spent[running[-1]] -= seconds
        return result

    for part, methods in PARTS.items():
        for owner, name in methods:
            patches.wrap(owner, name, functools.partial(timed, part))
    with nanwatch.attach(model):
        for _ in range(3):
            step()
        spent.clear()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        rest = time.perf_counter() - start + spent[None]
    patches.undo()
    print("    inside nanwatch at layer:", ", ".join(f"{part} {spent[part] / rest:.1%}" for part in PARTS))


def ops_outside_layers(count=500):
    """An op inside a layer call is passed on unseen, but one in a loss or a loop around the model is taped."""
    model, inputs = paddle.nn.Linear(8, 8), paddle.randn([4, 8])

    def step():
        hidden = start = model(inputs)
        for _ in range(count // 2):
            hidden = paddle.tanh(hidden) + start
        hidden.backward()

    variants = {"plain": contextlib.nullcontext, "layer": functools.partial(nanwatch.attach, model)}
    seconds = run_abreast(variants, step, 0.5, 2, 20, 21)
    plain, added = (each / count * 1e6 for each in (seconds["plain"], seconds["layer"] - seconds["plain"]))
    print(f"An op outside any layer: {spread(plain, ' us')} with its backward, and {spread(added, ' us')} to tape")


def main():
    paddle.set_device("cpu")
    ops_outside_layers()
    for name in workloads.TIMED:
        model, optimizer, step = workloads.build(name)
        attach = functools.partial(nanwatch.attach, model)
        variants = {
            "plain": contextlib.nullcontext,
            "plain again": contextlib.nullcontext,
            "bare reads": functools.partial(bare_reads, model, optimizer),
            "step": functools.partial(attach, level="step"),
            "layer": attach,
            "layer+optimizer": functools.partial(attach, optimizer),
        }
        costly = {
            "plain": contextlib.nullcontext,
            "op": functools.partial(attach, level="op"),
            "isfinite hooks": functools.partial(isfinite_hooks, model),
        }
        steps = 20 if name.startswith("tiny") else 1
        print_overheads(name, run_abreast(variants, step, 5, 2, steps, steps + 1))
        print_overheads(name, run_abreast(costly, step, 1, 2, steps, steps + 1))
        profile(model, step, 10 * steps)

"""Times whole steps on a GPU, with Paddle's own optimizer loop: 160 Linear layers, from launch-bound to compute-bound.

Where RIG_GPU_KERNELS is set, Paddle's wheel has no kernels for the card and only cuBLAS runs there. Copies of the same
sizes then stand in for the update's kernel. Paddle's flag cannot run at all, and of the hooks only the waits are timed.
"""

import contextlib
import functools
import os

import numpy as np
import paddle
from paddle import nn

import nanwatch
from benchmarks.steps import isfinite_hooks
from benchmarks.timing import in_fresh_process, interleave, print_overheads
from nanwatch.capture.record import ScanGroup, Scans, TensorRole
from nanwatch.framework.intercept import intercepting
from nanwatch.framework.tensors import gradients_of

HAS_KERNELS = "RIG_GPU_KERNELS" not in os.environ
SIZES = {"launch-bound": (256, 256, 20), "balanced": (1024, 4096, 8), "compute-bound": (1024, 16384, 4)}


def stand_in_for_updates():
    copy = paddle._C_ops.assign
    paddle._C_ops.momentum_ = lambda weight, gradient, *rest: copy(gradient)
    paddle._C_ops.adamw_ = lambda weight, gradient, *rest: [copy(gradient), copy(weight), *[None] * 4]


def build(kind, width, rows):
    model = nn.Sequential(*(nn.Linear(width, width, bias_attr=False) for _ in range(160)))
    for weight in model.parameters():
        weight.set_value(np.eye(width, dtype="float32"))
    optimizer = kind(1e-6, parameters=model.parameters())
    x = paddle.to_tensor(np.random.RandomState(0).rand(rows, width).astype("float32"))

    def step():
        model(x).backward(x)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    return model, optimizer, step


@contextlib.contextmanager
def bare_wait(optimizer):
    """Wait for the card before each update, and scan nothing."""
    update = optimizer.step

    def wait_then_update():
        paddle.device.synchronize()
        update()

    optimizer.step = wait_then_update
    yield
    del optimizer.step


@contextlib.contextmanager
def bare_late_wait(optimizer):
    """Wait for backward once the update is issued, and scan nothing. A stop at the update can cost no less."""
    update = optimizer.step
    backward_done = paddle.device.Event()

    def update_then_wait():
        backward_done.record()
        update()
        backward_done.synchronize()

    optimizer.step = update_then_wait
    yield
    del optimizer.step


@contextlib.contextmanager
def bare_scan(model, optimizer):
    """Wrap Paddle and scan the gradients as level "step" does, with no tape, no check and no journal."""
    update = optimizer.step
    parameters = model.parameters()

    def scan_then_update():
        scans = Scans([ScanGroup(TensorRole.GRADIENT, gradients_of(parameters))])
        update()
        scans.read()

    optimizer.step = scan_then_update
    with intercepting():
        yield
    del optimizer.step


@contextlib.contextmanager
def waits_of_hooks(model):
    hooks = [layer.register_forward_post_hook(lambda *_: paddle.device.synchronize()) for layer in model]
    hooks += [weight.register_hook(lambda _: paddle.device.synchronize()) for weight in model.parameters()]
    yield
    for hook in hooks:
        hook.remove()


@contextlib.contextmanager
def paddles_flag():
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    yield
    paddle.set_flags({"FLAGS_check_nan_inf": False})


def variants(model, optimizer):
    attach = functools.partial(nanwatch.attach, model)
    found = {
        "plain": contextlib.nullcontext,
        "a bare wait": functools.partial(bare_wait, optimizer),
        "a bare late wait": functools.partial(bare_late_wait, optimizer),
        "a bare scan": functools.partial(bare_scan, model, optimizer),
        "layer, at backward": functools.partial(attach, stop_at="backward"),
        "layer, at update": functools.partial(attach, stop_at="update"),
        "step, at update": functools.partial(attach, level="step", stop_at="update"),
    }
    if HAS_KERNELS:
        return {**found, "isfinite hooks": functools.partial(isfinite_hooks, model), "Paddle's flag": paddles_flag}
    return {**found, "the hooks' waits": functools.partial(waits_of_hooks, model)}


def peak(rows, stop_at):
    """Return the most that Paddle's pool has handed out, and its size. Without `stop_at` there is no watch."""
    if not HAS_KERNELS:
        stand_in_for_updates()
    model, _, step = build(paddle.optimizer.AdamW, 1024, rows)
    if stop_at:
        nanwatch.attach(model, stop_at=stop_at)
    for _ in range(12):
        step()
    return paddle.device.cuda.max_memory_allocated(), paddle.device.cuda.max_memory_reserved()


def print_peaks():
    for rows in (256, 4096):
        plain = np.array(in_fresh_process(__name__, "peak", rows, None))
        for stop_at in ("backward", "update"):
            used, pool = np.array(in_fresh_process(__name__, "peak", rows, stop_at)) / plain - 1
            print(f"Peak memory, {rows} rows, stop at {stop_at}: {used:+.2%} in use, {pool:+.2%} in the pool")


def main():
    print(paddle.device.cuda.get_device_name())
    if not HAS_KERNELS:
        stand_in_for_updates()
    for kind in (paddle.optimizer.Momentum, paddle.optimizer.AdamW):
        for title, (width, rows, steps) in SIZES.items():
            model, optimizer, step = build(kind, width, rows)
            seconds = interleave(variants(model, optimizer), step, 9, steps, 3, paddle.device.synchronize)
            print_overheads(f"{title}, {kind.__name__}", seconds)
    print_peaks()

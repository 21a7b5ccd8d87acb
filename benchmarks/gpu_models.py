"""Times whole models on a GPU: plain, watched, with hand-written hooks, and with Paddle's flag.

The steps are float32, on a random batch that stays on the card.
"""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_void_p

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import nanwatch
from benchmarks.timing import in_fresh_process, interleave, print_overheads
from nanwatch.framework import gpu
from nanwatch.guard.recovery.snapshots import Snapshots
from nanwatch.scan import driver

# Where RIG_GPU_KERNELS is set, Paddle's wheel has no kernels for the card, so its flag cannot run.
HAS_KERNELS = "RIG_GPU_KERNELS" not in os.environ
ROUNDS = 15
ROUNDS_OF_SLOW_VARIANTS = 3  # their cost is far above the noise
WARM_STEPS = 3
TIMED_STEPS = 4
MOST_NOISE = 0.01  # between "plain" and "plain again"
STEPS_WITH_SNAPSHOTS = 390
LONG_RUNS = (20_000, 100_000)  # updates


class Job:
    """A model with its optimizer and its batch."""

    def __init__(self, model, optimizer, shape, label_shape, classes):
        random = np.random.RandomState(0)
        self.model = model
        self.optimizer = optimizer
        self.inputs = paddle.to_tensor(random.randn(*shape).astype("float32"))
        self.labels = paddle.to_tensor(random.randint(classes, size=label_shape))

    def step(self):
        # With its default reduction, `cross_entropy` waits for the card in Paddle 2.6.
        loss = F.cross_entropy(self.model(self.inputs), self.labels, reduction="none").mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def step_and_read(self):
        float(self.step())


def resnet50(batch):
    model = paddle.vision.models.resnet50()
    optimizer = paddle.optimizer.Momentum(1e-4, parameters=model.parameters(), weight_decay=1e-4)
    return Job(model, optimizer, (batch, 3, 224, 224), batch, 1000)


def encoder(batch):
    """Build BERT-base without its embeddings, with a head that tags each of 128 tokens."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, activation="gelu")
    model = nn.Sequential(nn.TransformerEncoder(layer, 12), nn.Linear(768, 16))
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    return Job(model, optimizer, (batch, 128, 768), (batch, 128), 16)


def linear_stack():
    """Build 160 equal layers. They have many weights for little work, which magnifies the host's part of the cost."""
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias_attr=False) for _ in range(160)))
    optimizer = paddle.optimizer.Momentum(1e-6, parameters=model.parameters())
    return Job(model, optimizer, (4096, 1024), 4096, 1024)


JOBS = {
    "ResNet-50, batch 64": functools.partial(resnet50, 64),
    "ResNet-50, batch 128": functools.partial(resnet50, 128),
    "Encoder, batch 32": functools.partial(encoder, 32),
    "Encoder, batch 128": functools.partial(encoder, 128),
    "160 Linear layers": linear_stack,
}


@contextlib.contextmanager
def hooks_with_one_read(job):
    """Check each leaf layer's output and each gradient with Paddle's ops, and read the result before the update."""
    flags = []
    update = job.optimizer.step

    def check(tensor):
        flag = paddle.isfinite(tensor).all()
        if flags:
            flag = paddle.logical_and(flags.pop(), flag)
        flags.append(flag)

    def check_then_update():
        for weight in job.model.parameters():
            if not weight.stop_gradient:
                check(weight.grad)
        if not flags.pop():
            raise FloatingPointError
        update()

    leaves = [layer for layer in job.model.sublayers() if not layer.sublayers()]
    hooks = [layer.register_forward_post_hook(lambda layer, inputs, output: check(output)) for layer in leaves]
    job.optimizer.step = check_then_update
    yield
    del job.optimizer.step
    for hook in hooks:
        hook.remove()


@contextlib.contextmanager
def paddles_flag():
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    yield
    paddle.set_flags({"FLAGS_check_nan_inf": False})


def card_seconds(step):
    """Time a step with two events on Paddle's stream, so that no wait empties the queue before the timed steps."""
    stream = c_void_p(gpu.current_stream(0))
    events = []
    with driver.context(0):
        for steps in (WARM_STEPS, TIMED_STEPS):
            for _ in range(steps):
                step()
            events.append(driver.fetch(c_void_p, "cuEventCreate", 0))
            driver.call("cuEventRecord", events[-1], stream)
        paddle.device.synchronize()
        milliseconds = driver.fetch(c_float, "cuEventElapsedTime", *events).value
        for event in events:
            driver.call("cuEventDestroy_v2", event)
    return milliseconds / 1e3 / TIMED_STEPS


def print_costs(title, step, variants, rounds=ROUNDS):
    """Print what each variant adds to a plain step."""
    variants = {"plain": contextlib.nullcontext, **variants}
    seconds = interleave(variants, functools.partial(card_seconds, step), rounds)
    print_overheads(title, seconds)
    if "plain again" in seconds and abs(np.median(seconds["plain again"] / seconds["plain"]) - 1) > MOST_NOISE:
        print('    Do not use these figures: "plain again" is more than a point from "plain".')


def print_times(name, job):
    attach = functools.partial(nanwatch.attach, job.model)
    defaults = {"plain again": contextlib.nullcontext, "defaults": attach}
    settings = {
        'level="step"': functools.partial(attach, level="step"),
        'stop_at="backward"': functools.partial(attach, stop_at="backward"),
    }
    slow = {
        'level="op"': functools.partial(attach, level="op"),
        "hooks, one read": functools.partial(hooks_with_one_read, job),
    }
    if HAS_KERNELS:
        slow["Paddle's flag"] = paddles_flag
    title = f"{name}, a loop that reads its loss"
    print_costs(title, job.step_and_read, {**defaults, **settings})
    print_costs(title, job.step_and_read, slow, ROUNDS_OF_SLOW_VARIANTS)
    print_costs(f"{name}, a loop that does not", job.step, defaults)


def updates_with_a_snapshot(updates):
    """List the counts of updates at which a run of this length takes a snapshot."""
    snapshots = Snapshots(limit=0)
    due = []
    for count in range(updates):
        if snapshots.is_due(count):
            snapshots.note_due(count)
            due.append(count)
    return due


def print_snapshot_cost(name, job):
    """Print how much longer a step takes if it has a snapshot, and what that comes to in a long run.

    The first snapshots need new memory. So those that are not timed count as much as the later half of those that are.
    """
    seconds = []
    with nanwatch.attach(job.model):
        for _ in range(STEPS_WITH_SNAPSHOTS):
            start = time.perf_counter()
            job.step_and_read()
            seconds.append(time.perf_counter() - start)
    usual = np.median(seconds)
    added = np.array(seconds)[updates_with_a_snapshot(STEPS_WITH_SNAPSHOTS)] - usual
    later = added[len(added) // 2 :].mean()
    print(f"{name}: the first {len(added)} snapshots add {added.sum():.2f} s, the later ones {later * 1e3:.0f} ms each")
    for updates in LONG_RUNS:
        count = len(updates_with_a_snapshot(updates))
        total = added.sum() + later * (count - len(added))
        print(f"    {updates} updates: {count} snapshots, {total / (updates * usual):+.2%}")


def peak(name, is_watched):
    """Return the most that Paddle's pool has handed out, and its size. Paddle 2.6 cannot reset those."""
    job = JOBS[name]()
    if is_watched:
        nanwatch.attach(job.model)
    for _ in range(12):
        job.step_and_read()
    return paddle.device.cuda.max_memory_allocated(), paddle.device.cuda.max_memory_reserved()


def print_peaks(name):
    with ThreadPoolExecutor() as pool:
        plain, watched = pool.map(functools.partial(in_fresh_process, __name__, "peak", name), [False, True])
    in_use, reserved = np.array(watched) / plain - 1
    print(f"{name}: peak memory {in_use:+.2%} in use, {reserved:+.2%} reserved")


def main():
    print(paddle.device.cuda.get_device_name())
    for name in JOBS:  # this comes first, while this process holds none of the card's memory
        print_peaks(name)
    name = "ResNet-50, batch 64"
    print_snapshot_cost(name, JOBS[name]())
    for name, build in JOBS.items():
        print_times(name, build())

"""Measures the time from a fault to its report: on ResNet-50, and as a model grows tenfold."""

import contextlib
import io
import time

import numpy as np
import paddle
from paddle import nn

import nanwatch
from benchmarks import memory, workloads
from benchmarks.timing import host_seconds, in_fresh_process, interleave, spread

FAULTS = {"forward": lambda x: paddle.log(x - 1e9), "backward": lambda x: x + paddle.sqrt(x - x.detach())}
ROUNDS_ON_CPU = 15
ROUNDS_ON_GPU = 5


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def until_report(step):
    """Run a faulty step, and return the seconds until it was stopped and the op that was blamed."""
    start = time.perf_counter()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            step()
    except nanwatch.NonFiniteError as stop:
        return time.perf_counter() - start, stop.fault.op
    raise AssertionError("the fault was missed")


def resnet(phase):
    """Measure a fault in the worst place for its phase.

    All of forward comes after the stem, and all of backward after the last block.
    """
    model, optimizer, step = workloads.build("ResNet-50")
    seconds = min(timed(step) for _ in range(2))
    step_peak = memory.peak()
    nanwatch.attach(model, optimizer)
    layer = {"forward": model.conv1, "backward": model.layer4}[phase]
    layer.register_forward_post_hook(lambda layer, inputs, output: FAULTS[phase](output))
    elapsed, op = until_report(step)
    return seconds, elapsed - seconds, memory.peak() / step_peak, op


class Chain(nn.Layer):
    """So many layers in a row, and then so many ops. While it is `broken`, it makes NaN before the first."""

    def __init__(self, layers, ops):
        super().__init__()
        self.stack = nn.Sequential(*(nn.Linear(8, 8, bias_attr=False) for _ in range(layers)))
        self.ops = ops
        self.broken = False

    def forward(self, x):
        if self.broken:
            x = FAULTS["forward"](x)
        x = self.stack(x)
        for _ in range(self.ops):
            x = paddle.tanh(x)
        return x


class TimedChain:
    """A chain with its input, ready to be timed."""

    def __init__(self, layers, ops):
        self.model = Chain(layers, ops)
        self.x = paddle.randn([4, 8])
        self.parameters = self.model.parameters()
        for weight in self.parameters:
            weight.set_value(np.eye(8, dtype="float32"))

    def step(self):
        for parameter in self.parameters:
            parameter.clear_gradient(False)
        self.model(self.x).sum().backward()

    def measure(self):
        """Return the seconds of a plain step, of a watched one, and of a faulty one until its report."""
        variants = {"plain": contextlib.nullcontext, "layer": lambda: nanwatch.attach(self.model)}
        seconds = interleave(variants, lambda: host_seconds(self.step, steps=3, warm_up=3), rounds=3)
        with nanwatch.attach(self.model):
            self.model.broken = True
            diagnosis, _ = until_report(self.step)
            self.model.broken = False
        return [np.median(seconds["plain"]), np.median(seconds["layer"]), diagnosis]


def many_calls(count):
    """Measure what a watch adds to a step of so many outermost calls, each followed by an op and a logged value."""
    cell = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8))
    x = paddle.randn([4, 8])

    def step():
        hidden = x
        logged = []
        for _ in range(count):
            hidden = 0.5 * hidden + cell(x)
            logged.append(hidden.detach().mean())
        hidden.sum().backward()

    variants = {"plain": contextlib.nullcontext, "layer": lambda: nanwatch.attach(cell)}
    seconds = interleave(variants, lambda: host_seconds(step), rounds=7)
    return np.median(seconds["layer"] - seconds["plain"])


def many_blocks(count):
    """Measure what a watch adds to a step that calls so many BatchNorm blocks of a `LayerList`, one by one."""
    blocks = nn.LayerList([nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8)) for _ in range(count)])
    x = paddle.randn([4, 8])

    def step():
        sum(block(x) for block in blocks).sum().backward()

    variants = {"plain": contextlib.nullcontext, "layer": lambda: nanwatch.attach(blocks)}
    seconds = interleave(variants, lambda: host_seconds(step), rounds=7)
    return np.median(seconds["layer"] - seconds["plain"])


def report_resnet(phase):
    step, diagnosis, peak, op = in_fresh_process(__name__, "resnet", phase)
    print(
        f"ResNet-50, {phase} fault in {op}: step {step:.2f} s, fault to report {diagnosis:.2f} s"
        f" ({diagnosis / step:.1f} steps), peak memory {peak:.2f} times a step's"
    )


def report_growth(what, small_chain, large_chain):
    """Print how the times grow from one chain to another that is ten times its size."""
    rounds = ROUNDS_ON_CPU
    if memory.on_gpu():
        rounds = ROUNDS_ON_GPU
    small_rounds = []
    large_rounds = []
    for _ in range(rounds):
        small_rounds.append(small_chain.measure())
        large_rounds.append(large_chain.measure())
    small_plain, small_watched, small_diagnosis = np.array(small_rounds).T
    large_plain, large_watched, large_diagnosis = np.array(large_rounds).T

    plain = spread(large_plain / small_plain, " times")
    watched = spread(large_watched / small_watched, " times")
    diagnosis = spread(large_diagnosis / small_diagnosis, " times")
    added = np.median(large_watched - large_plain) / np.median(small_watched - small_plain)
    print(
        f"Ten times the {what}: a plain step {plain}, a watched one {watched},"
        f" the time that the watch adds {added:.1f} times, a diagnosis {diagnosis}"
    )


def main():
    ratio = many_calls(4000) / many_calls(500)
    print(f"Eight times the outermost calls: the time that the watch adds {ratio:.1f} times")
    for count in (250, 1000, 4000):
        print(f"{count} blocks that are called one by one: the watch adds {many_blocks(count):.3f} s")
    for phase in FAULTS:
        report_resnet(phase)
    report_growth("layers", TimedChain(layers=200, ops=0), TimedChain(layers=2000, ops=0))
    report_growth("ops", TimedChain(layers=1, ops=500), TimedChain(layers=1, ops=5000))

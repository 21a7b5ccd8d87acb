"""From the fault to the report: on ResNet-50, and as a model grows tenfold."""

import contextlib
import io
import time

import numpy as np
import paddle
from paddle import nn

import nanwatch
from benchmarks import memory, workloads
from benchmarks.timing import in_fresh_process, interleave, spread

FAULTS = {"forward": lambda x: paddle.log(x - 1e9), "backward": lambda x: x + paddle.sqrt(x - x.detach())}


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def until_report(step):
    start = time.perf_counter()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            step()
    except nanwatch.NonFiniteError as stop:
        return time.perf_counter() - start, stop.fault.op
    raise AssertionError("the fault was missed")


def resnet(phase):
    """The worst places: all of forward comes after the stem, and all of backward after the last block."""
    model, optimizer, step = workloads.build("ResNet-50")
    seconds, step_peak = min(timed(step) for _ in range(2)), memory.peak()
    nanwatch.attach(model, optimizer)
    layer = model.conv1 if phase == "forward" else model.layer4
    layer.register_forward_post_hook(lambda layer, inputs, output: FAULTS[phase](output))
    elapsed, op = until_report(step)
    return seconds, elapsed - seconds, memory.peak() / step_peak, op


class Chain(nn.Layer):
    def __init__(self, layers, ops):
        super().__init__()
        self.stack = nn.Sequential(*(nn.Linear(8, 8, bias_attr=False) for _ in range(layers)))
        self.ops, self.broken = ops, False

    def forward(self, x):
        x = self.stack(FAULTS["forward"](x) if self.broken else x)
        for _ in range(self.ops):
            x = paddle.tanh(x)
        return x


class Growth:
    """A chain's added cost in a healthy step, and the time to its report."""

    def __init__(self, layers, ops):
        self.model, self.x = Chain(layers, ops), paddle.randn([4, 8])
        self.parameters = self.model.parameters()
        for weight in self.parameters:
            weight.set_value(np.eye(8, dtype="float32"))

    def step(self):
        for parameter in self.parameters:
            parameter.clear_gradient(False)
        self.model(self.x).sum().backward()

    def measure(self):
        variants = {"plain": contextlib.nullcontext, "layer": lambda: nanwatch.attach(self.model)}
        seconds = interleave(variants, self.step, 3, 3, 3)
        with nanwatch.attach(self.model):
            self.model.broken = True
            diagnosis = until_report(self.step)[0]
            self.model.broken = False
        return [np.median(seconds["plain"]), np.median(seconds["layer"]), diagnosis]


def many_calls(count):
    """The time that a watch adds to a step of so many outermost calls, each with an op and a logged value after it."""
    cell, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8)), paddle.randn([4, 8])

    def step():
        hidden, logged = x, []
        for _ in range(count):
            hidden = 0.5 * hidden + cell(x)
            logged.append(hidden.detach().mean())
        hidden.sum().backward()

    seconds = interleave({"plain": contextlib.nullcontext, "layer": lambda: nanwatch.attach(cell)}, step, 7)
    return np.median(seconds["layer"] - seconds["plain"])


def main():
    print(
        f"Eight times the outermost calls: the time that the watch adds {many_calls(4000) / many_calls(500):.1f} times"
    )
    for phase in FAULTS:
        step, diagnosis, peak, op = in_fresh_process(__name__, "resnet", phase)
        print(
            f"ResNet-50, {phase} fault in {op}: step {step:.2f} s, fault to report {diagnosis:.2f} s"
            f" ({diagnosis / step:.1f} steps), peak memory {peak:.2f} times a step's"
        )
    for what, *sizes in (("layers", (200, 0), (2000, 0)), ("ops", (1, 500), (1, 5000))):
        chains = [Growth(*size) for size in sizes]
        small, large = np.array(
            [[chain.measure() for chain in chains] for _ in range(5 if memory.on_gpu() else 15)]
        ).transpose(1, 2, 0)
        plain, watched, diagnosis = (spread(ratios, " times") for ratios in large / small)
        added = np.median(large[1] - large[0]) / np.median(small[1] - small[0])
        print(
            f"Ten times the {what}: a plain step {plain}, a watched one {watched},"
            f" the time that the watch adds {added:.1f} times, a diagnosis {diagnosis}"
        )

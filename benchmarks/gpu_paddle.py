"""Times Paddle on a GPU: stacks of layers that keep the card busy, and the host's share of the cost."""

import contextlib
import functools
import time
import timeit
from unittest import mock

import numpy as np
import paddle
from paddle import nn

import nanwatch
from benchmarks.timing import interleave, print_overheads, spread
from benchmarks.workloads import stack
from nanwatch.core.arrays import F32
from nanwatch.scan.launcher import Launcher, counters


def variants(model, *levels):
    return {
        "plain": contextlib.nullcontext,
        **{level: functools.partial(nanwatch.attach, model, level=level) for level in levels},
    }


def busy(title, make, depth, shape):
    """Print the overhead at each level for a stack of equal layers."""
    model, step = stack(make, depth, shape)
    controlled = {**variants(model, "step", "layer"), "plain again": contextlib.nullcontext}
    print_overheads(title, interleave(controlled, step, 15, 4, 2, paddle.device.synchronize))
    print_overheads(title, interleave(variants(model, "op"), step, 4, 2, 2, paddle.device.synchronize))
    with nanwatch.attach(model):
        step()
        counters.clear()
        for _ in range(10):
            step()
        print(f"    per step: {counters['waits'] / 10:.1f} waits, {counters['launches'] / 10:.1f} launches")


class Emit(nn.Layer):
    """Hands out a ready tensor, so that all the host time measured is nanwatch's."""

    def __init__(self, outputs):
        super().__init__()
        self.output = [outputs]

    def forward(self, x):
        return self.output[0]


def host_time(title, elements):
    """Print the host's time for each watched layer whose output has so many elements."""
    outputs = [paddle.to_tensor(np.ones(elements, "float32"), stop_gradient=False) for _ in range(2)]
    layers = [Emit(outputs[index % 2]) for index in range(400)]
    x = outputs[0]
    model = nn.Sequential(*layers)
    seconds = []

    def clock(x):
        start = time.perf_counter()
        for layer in layers:
            x = layer(x)
        seconds.append((time.perf_counter() - start) / len(layers))
        return x

    model.forward = clock
    medians = {"plain": [], "layer": []}
    for _ in range(9):
        for name, variant in variants(model, "layer").items():
            with variant():
                for _ in range(8):
                    model(x)
                    paddle.device.synchronize()
            medians[name].append(np.median(seconds[-6:]))
    added = np.array(medians["layer"]) - medians["plain"]
    print(f"Host time per watched layer, {title}: {spread(added * 1e6, ' us')}")


def bare_launch():
    """Print the driver's share of a launch: the call that the launcher makes, on one block of one element."""
    data = paddle.to_tensor(np.ones(1, "float32"))
    launcher = Launcher(0, int)
    with mock.patch.object(launcher, "_launch_kernel", wraps=launcher._launch_kernel) as launch:
        launcher.scan(0, data.data_ptr(), 1, F32)
    call = functools.partial(launcher._launch_kernel, *launch.call_args.args)
    seconds = np.array(timeit.repeat(call, setup=paddle.device.synchronize, repeat=25, number=400)) / 400
    print(f"Host time of a bare launch through ctypes: {spread(seconds * 1e6, ' us')}")


def main():
    print(paddle.device.cuda.get_device_name())
    host_time("small outputs, launched in batches", 4096)
    host_time("large outputs, one launch each", 1_100_000)
    bare_launch()
    linear = functools.partial(nn.Linear, 4096, 4096, bias_attr=False)
    convolution = functools.partial(nn.Conv2D, 256, 256, 3, padding=1, bias_attr=False)
    busy("24 Linear(4096, 4096), batch 16384", linear, 24, (16384, 4096))
    busy("24 Conv2D(256, 256, 3), 64x56x56", convolution, 24, (64, 256, 56, 56))

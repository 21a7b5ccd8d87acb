"""Paddle on a GPU: stacks that keep the card busy, and the host's share of the cost."""

import contextlib
import functools
import time

import numpy as np
import paddle
from paddle import nn

import nanwatch
from nanwatch.scan.launcher import tally

from .timing import in_fresh_process, interleave, print_overheads, spread


def stack(make, depth, shape):
    model = nn.Sequential(*(make() for _ in range(depth)))
    weight = model[0].weight
    fan_in = weight.shape[0] if len(weight.shape) == 2 else np.prod(weight.shape[1:])
    values = (np.random.RandomState(0).randn(*weight.shape) / np.sqrt(fan_in)).astype("float32")
    for layer in model:
        layer.weight.set_value(values)
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, "float32"))
    parameters = model.parameters()

    def step():
        model(x).backward(x)
        for parameter in parameters:
            parameter.clear_gradient(False)

    return model, step


def variants(model, *levels):
    return {
        "plain": contextlib.nullcontext,
        **{level: functools.partial(nanwatch.attach, model, level=level) for level in levels},
    }


def busy(title, make, depth, shape):
    model, step = stack(make, depth, shape)
    print_overheads(title, interleave(variants(model, "step", "layer", "op"), step, 7, 3, 2, paddle.device.synchronize))
    with nanwatch.attach(model):
        step()
        tally.clear()
        for _ in range(10):
            step()
        print(f"    per step: {tally['waits'] / 10:.1f} waits, {tally['launches'] / 10:.1f} launches")


class Emit(nn.Layer):
    """Hands out a ready tensor, so that all the host time measured is nanwatch's."""

    def __init__(self, outputs):
        super().__init__()
        self.output = [outputs]

    def forward(self, x):
        return self.output[0]


def host_time(title, elements):
    outputs = [paddle.to_tensor(np.ones(elements, "float32"), stop_gradient=False) for _ in range(2)]
    layers, x = [Emit(outputs[index % 2]) for index in range(400)], outputs[0]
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
    print(
        f"Host time per watched layer, {title}: {spread((np.array(medians['layer']) - medians['plain']) * 1e6, ' us')}"
    )


def peak_memory(watched):
    model, step = stack(lambda: nn.Conv2D(64, 64, 3, padding=1, bias_attr=False), 24, (32, 64, 56, 56))
    if watched:
        nanwatch.attach(model)
    for _ in range(4):
        step()
    return paddle.device.cuda.max_memory_allocated()


def main():
    print(paddle.device.cuda.get_device_name())
    host_time("small outputs, launched in batches", 4096)
    host_time("large outputs, one launch each", 1_100_000)
    for depth in (24, 48):
        busy(
            f"{depth} Linear(4096, 4096), batch 16384",
            lambda: nn.Linear(4096, 4096, bias_attr=False),
            depth,
            (16384, 4096),
        )
        convolution = functools.partial(nn.Conv2D, 256, 256, 3, padding=1, bias_attr=False)
        busy(f"{depth} Conv2D(256, 256, 3), 64x56x56", convolution, depth, (64, 256, 56, 56))
    plain, watched = (in_fresh_process(__name__, "peak_memory", flag) for flag in (False, True))
    print(f"Peak memory of 24 Conv2D(64, 64, 3): {plain / 2**20:.0f} MiB plain, {watched / plain - 1:+.1%} watched")

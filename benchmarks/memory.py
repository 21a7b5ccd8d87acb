"""Peak memory of a healthy run, and its drift over a long one."""

import resource
from pathlib import Path

import paddle

import nanwatch

from . import workloads
from .timing import in_fresh_process


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak():
    """Of Paddle's allocations on a GPU; of the whole process on the CPU."""
    if paddle.get_device().startswith("gpu"):
        return paddle.device.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def healthy_peak(name, watched):
    model, optimizer, step = workloads.build(name)
    if watched:
        nanwatch.attach(model, optimizer)
    for _ in range(4):
        step()
    return peak()


def drift(watched, steps=100_000):
    model, optimizer, step = workloads.build("MLP")
    if watched:
        nanwatch.attach(model, optimizer)
    for number in range(steps):
        step()
        if number == 1000:
            early = resident()
    return resident() - early


def main():
    for name in workloads.TIMED:
        plain, watched = (in_fresh_process(__name__, "healthy_peak", name, flag) for flag in (False, True))
        print(f"{name}: peak {plain / 2**20:.0f} MiB plain, {watched / plain - 1:+.1%} watched")
    if paddle.get_device() == "cpu":
        plain, watched = (in_fresh_process(__name__, "drift", flag) / 2**20 for flag in (False, True))
        print(f"Growth from step 1,000 to step 100,000: {plain:+.2f} MiB plain, {watched:+.2f} MiB watched")

"""Peak memory of a healthy run, and its drift over a long one."""

import resource
from ctypes import byref, c_size_t
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from benchmarks import workloads
from benchmarks.timing import in_fresh_process, spread


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def on_gpu():
    return paddle.get_device().startswith("gpu")


def on_card():
    """All that is in use, nanwatch's own allocations too."""
    if not on_gpu():
        return 0
    from nanwatch.scan import driver

    free, total = c_size_t(), c_size_t()
    with driver.context(0):
        driver.call("cuMemGetInfo_v2", byref(free), byref(total))
    return total.value - free.value


def peak():
    """Of Paddle's allocations on a GPU; of the whole process on the CPU."""
    if on_gpu():
        return paddle.device.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


STACKS = {
    "24 Conv2D(64, 64, 3)": (lambda: nn.Conv2D(64, 64, 3, padding=1, bias_attr=False), 24, (32, 64, 56, 56)),
    "4 Linear(8, 8)": (lambda: nn.Linear(8, 8, bias_attr=False), 4, (4, 8)),
}


def step_of(name, watched):
    *attached, step = workloads.stack(*STACKS[name]) if name in STACKS else workloads.build(name)
    if watched:
        import nanwatch  # its modules count too

        nanwatch.attach(*attached)
    return step


def healthy_peak(name, watched):
    step = step_of(name, watched)
    for _ in range(4):
        step()
    return peak()


def drift(watched, steps=100_000):
    step = step_of("4 Linear(8, 8)" if on_gpu() else "MLP", watched)
    for number in range(steps):
        step()
        if number == 1000:
            early = resident(), on_card()
    return resident() - early[0], on_card() - early[1]


def main():
    for name in ("24 Conv2D(64, 64, 3)", "ResNet-18", "encoder") if on_gpu() else workloads.TIMED:
        plain, watched = (
            np.array([in_fresh_process(__name__, "healthy_peak", name, flag) for _ in range(1 if on_gpu() else 5)])
            for flag in (False, True)
        )
        added = spread((watched / np.median(plain) - 1) * 100, "%", sign="+")
        print(f"{name}: peak {np.median(plain) / 2**20:.0f} MiB plain, {added} watched")
    for flag in (False, True):
        host, card = np.array(in_fresh_process(__name__, "drift", flag)) / 2**20
        growth = f"{host:+.2f} MiB" + f", {card:+.2f} MiB on the card" * on_gpu()
        print(f"Growth from step 1,000 to step 100,000, {'watched' if flag else 'plain'}: {growth}")

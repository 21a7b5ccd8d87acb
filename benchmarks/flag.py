"""What FLAGS_check_nan_inf adds in its first steps. It slows with every op, so each model gets a fresh process."""

import subprocess
import time

import numpy as np
import paddle

from . import workloads
from .timing import in_fresh_process, spread

LIMIT = 120


def measure(name):
    paddle.set_device("cpu")
    step, seconds = workloads.build(name)[2], []
    for flag in (False, False, False, False, True, True, True):
        paddle.set_flags({"FLAGS_check_nan_inf": flag})
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return (np.array(seconds[4:]) / np.median(seconds[1:4]) * 100 - 100).tolist()


def main():
    for name in workloads.TIMED:
        try:
            result = spread(in_fresh_process(__name__, "measure", name, timeout=LIMIT), "%", 0, "+")
        except subprocess.TimeoutExpired:
            result = f"not done in {LIMIT} s"
        print(f"{name}: FLAGS_check_nan_inf, first 3 steps {result}")

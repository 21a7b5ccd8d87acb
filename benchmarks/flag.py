"""What FLAGS_check_nan_inf adds in its first steps. It slows with every op, so each crew stops after three."""

import contextlib
import functools

import paddle

from benchmarks import workloads
from benchmarks.abreast import run_abreast
from benchmarks.timing import print_overheads


@contextlib.contextmanager
def warmed_up(step, flag):
    step()
    step()
    paddle.set_flags({"FLAGS_check_nan_inf": flag})
    yield


def main():
    paddle.set_device("cpu")
    for name in workloads.TIMED:
        step = workloads.build(name)[2]
        variants = {
            "plain": functools.partial(warmed_up, step, False),
            "FLAGS_check_nan_inf": functools.partial(warmed_up, step, True),
        }
        try:
            print_overheads(name, run_abreast(variants, step, minutes=0, rounds=3, warm_up=0))
        except TimeoutError as error:
            print(f"{name}: {error}")

"""Each variant in a process of its own, taking turns step by step on one core.

A shared machine changes speed by tens of percent within a second. Neighbouring steps see nearly the same machine, and
a variant that stays on between its turns is measured as it runs in a long job, not just after it was set up.
"""

import contextlib
import multiprocessing
import os
import time

import numpy as np

_fork = multiprocessing.get_context("fork")


def _serve(pipe, variant, step):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with variant():
        for untimed in iter(pipe.recv, None):
            for _ in range(untimed):
                step()
            start = time.perf_counter()
            step()
            pipe.send(time.perf_counter() - start)


@contextlib.contextmanager
def worker(variant, step):
    """Yields a function that runs some untimed steps and then a timed one, and returns the seconds of that."""
    ours, theirs = _fork.Pipe()
    process = _fork.Process(target=_serve, args=(theirs, variant, step), daemon=True)
    process.start()
    theirs.close()

    def turn(untimed, limit=None):
        ours.send(untimed)
        if not ours.poll(limit):
            process.kill()
            raise TimeoutError
        return ours.recv()

    try:
        yield turn
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join()


def take_turns(variants, step, crews, rounds, untimed=0, warm_up=2):
    """Seconds per step, by variant and round. One process can be lucky with its pages, so there are several crews."""
    seconds = {name: [] for name in variants}
    order = np.random.RandomState(0)
    for _ in range(crews):
        with contextlib.ExitStack() as stack:
            turns = {name: stack.enter_context(worker(variant, step)) for name, variant in variants.items()}
            for turn in turns.values():
                turn(warm_up - 1)
            for _ in range(rounds):
                for name in order.permutation(list(variants)):
                    seconds[name].append(turns[name](untimed))
    return {name: np.array(values) for name, values in seconds.items()}

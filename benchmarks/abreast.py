"""Times variants on the CPU: a process for each, all running at once on one core.

A shared machine changes speed by tens of percent within a second, so even neighbouring steps cannot be compared. The
kernel switches between these processes every few milliseconds, so all see the same machine. Each counts its CPU time.
"""

import contextlib
import multiprocessing
import os
import time

import numpy as np

_LIMIT = 120
_fork = multiprocessing.get_context("fork")


def _serve(pipe, variant, step):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with variant():
        for steps in iter(pipe.recv, None):
            start = time.process_time()
            for _ in range(steps):
                step()
            pipe.send((time.process_time() - start) / steps)


@contextlib.contextmanager
def _worker(variant, step):
    ours, theirs = _fork.Pipe()
    process = _fork.Process(target=_serve, args=(theirs, variant, step), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(10)
        process.kill()


def _round(pipes, steps):
    for pipe in pipes:
        pipe.send(steps)
    if not all(pipe.poll(_LIMIT) for pipe in pipes):
        raise TimeoutError(f"a round was not done in {_LIMIT} s")
    return [pipe.recv() for pipe in pipes]


def run_abreast(variants, step, minutes, rounds, steps=1, warm_up=2):
    """Seconds per step, by variant and crew.

    A process keeps its luck with pages and with its place in the queue. So a sample is a whole crew of new processes,
    started in shuffled order. Crews follow each other for so many minutes, and there are at least six.
    """
    seconds, order = {name: [] for name in variants}, np.random.RandomState(0)
    end = time.monotonic() + 60 * minutes
    while len(seconds["plain"]) < 6 or time.monotonic() < end:
        names = order.permutation(list(variants))
        with contextlib.ExitStack() as stack:
            pipes = [stack.enter_context(_worker(variants[name], step)) for name in names]
            if warm_up:
                _round(pipes, warm_up)
            for name, mean in zip(names, np.mean([_round(pipes, steps) for _ in range(rounds)], axis=0)):
                seconds[name].append(mean)
    return {name: np.array(values) for name, values in seconds.items()}

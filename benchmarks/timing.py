"""Interleaved timing: every round runs every variant, so that a drifting machine moves them all alike."""

import json
import subprocess
import sys
import time

import numpy as np


def spread(values, unit="", digits=1, sign=""):
    """The median and its 95% confidence interval, from the ranks."""
    reach = min(50, 98 / np.sqrt(len(values)))
    low, middle, high = (f"{value:{sign}.{digits}f}" for value in np.percentile(values, [50 - reach, 50, 50 + reach]))
    return f"{middle}{unit} ({low} to {high})"


def host_seconds(step, steps=1, warm_up=1):
    """Return the seconds that a step takes, by the host's clock."""
    for _ in range(warm_up):
        step()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def interleave(variants, measure, rounds):
    """Return the results of `measure`, by variant and round. A variant makes the context that it runs in."""
    seconds = {name: [] for name in variants}
    order = np.random.RandomState(0)
    for _ in range(rounds):
        for name in order.permutation(list(variants)):
            with variants[name]():
                seconds[name].append(measure())
    return {name: np.array(values) for name, values in seconds.items()}


def print_overheads(title, seconds):
    plain = seconds["plain"]
    print(f"{title}: plain {spread(plain * 1e3, ' ms', 2)}, {len(plain)} samples")
    for name, values in seconds.items():
        if name != "plain":
            added = (values / plain - 1) * 100
            low, high = np.percentile(added, [25, 75])
            print(f"    {name:20} {spread(added, '%', sign='+'):32} quartiles {low:+.1f} and {high:+.1f}")


def in_fresh_process(module, function, *args):
    code = f"import json, {module} as m; print('\\n' + json.dumps(m.{function}(*{args!r})))"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr[-2000:])
    return json.loads(run.stdout.splitlines()[-1])

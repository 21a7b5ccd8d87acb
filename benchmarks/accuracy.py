"""Planted faults in real models: how many are stopped, and at which op. tests/diagnosis/planting.py has the method."""

import collections
import multiprocessing
import os
import re
import sys

import paddle

from tests.corpora import real_models
from tests.diagnosis import planting

TRIALS = 18


def under_the_flag(subject, planted):
    """In a fork, since the flag slows with every op. The planter spoils values by `subtract`, so that is right."""
    child = os.fork()
    if child:
        return ["silent", "stopped at the fault", "stopped elsewhere"][min(2, os.waitpid(child, 0)[1] >> 8)]
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        with planted():
            paddle.set_flags({"FLAGS_check_nan_inf": True})
            subject.step()
    except Exception as error:
        os._exit(1 if re.search(r"op=subtract,", str(error)) else 2)
    os._exit(0)


def study(name):
    rows = []
    for subject, site, planted, harmful, outcome, fault in planting.trials(name, TRIALS):
        rows.append((harmful, outcome, under_the_flag(subject, planted)))
        if outcome not in ("exact", "harmless"):
            print(
                name,
                outcome,
                site[1:],
                fault and (fault.phase, fault.op, fault.layer, fault.line, fault.reason),
                file=sys.stderr,
            )
    return rows


def main():
    paddle.set_device("cpu")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        rows = [row for rows in pool.imap_unordered(study, real_models.REAL_MODELS) for row in rows]
        pool.close()
        pool.join()  # or Paddle reports the signal that ends each worker
    print(f"Paddle {paddle.__version__}, {len(real_models.REAL_MODELS)} models, {len(rows)} planted faults")
    for harmful in (True, False):
        for column, tool in ((1, "nanwatch"), (2, "FLAGS_check_nan_inf")):
            counts = collections.Counter(row[column] for row in rows if row[0] == harmful)
            print(f"{'harmful' if harmful else 'harmless'}, {tool}: {dict(counts)}")

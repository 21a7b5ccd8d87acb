"""Plants faults in real models, and counts how many are stopped and at which op.

tests/diagnosis/planting.py has the method.
"""

import collections
import multiprocessing
import os
import sys
from typing import NamedTuple

import paddle

from tests.corpora import real_models
from tests.diagnosis import planting

TRIALS = 18
PROCESSES = 2

# How the child process that runs under Paddle's flag ends.
EXIT_SILENT = 0
EXIT_AT_FAULT = 1
EXIT_ELSEWHERE = 2


class Row(NamedTuple):
    """What both tools made of one planted fault."""

    is_harmful: bool
    with_nanwatch: str
    with_flag: str


def outcome_with_flag(trial):
    """Run the step under FLAGS_check_nan_inf. That happens in a fork, since the flag gets slower with every op."""
    child = os.fork()
    if child == 0:
        os._exit(run_with_flag(trial))
    _, status = os.waitpid(child, 0)
    exit_code = status >> 8
    if exit_code == EXIT_SILENT:
        return "silent"
    if exit_code == EXIT_AT_FAULT:
        return "stopped at the fault"
    return "stopped elsewhere"


def run_with_flag(trial):
    """Run the step with no output, and return the exit code."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        with trial.planted():
            paddle.set_flags({"FLAGS_check_nan_inf": True})
            trial.subject.step()
    except Exception as error:
        if "op=subtract," in str(error):  # the fault is planted with `subtract`, so that is the right op
            return EXIT_AT_FAULT
        return EXIT_ELSEWHERE
    return EXIT_SILENT


def study(name):
    """Make the trials for one model, and print those that nanwatch got wrong."""
    rows = []
    for trial in planting.trials(name, TRIALS):
        rows.append(Row(trial.is_harmful, trial.outcome, outcome_with_flag(trial)))
        if trial.outcome in ("exact", "harmless"):
            continue
        fault = trial.fault
        reported = None
        if fault is not None:
            reported = (fault.phase, fault.op, fault.layer, fault.line, fault.reason)
        print(name, trial.outcome, trial.site.place, reported, file=sys.stderr)
    return rows


def print_counts(title, rows):
    with_nanwatch = collections.Counter(row.with_nanwatch for row in rows)
    with_flag = collections.Counter(row.with_flag for row in rows)
    print(f"{title}, nanwatch: {dict(with_nanwatch)}")
    print(f"{title}, FLAGS_check_nan_inf: {dict(with_flag)}")


def main():
    paddle.set_device("cpu")
    rows = []
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        for rows_of_model in pool.imap_unordered(study, real_models.REAL_MODELS):
            rows.extend(rows_of_model)
        pool.close()
        pool.join()  # or Paddle reports the signal that ends each worker
    print(f"Paddle {paddle.__version__}, {len(real_models.REAL_MODELS)} models, {len(rows)} planted faults")
    print_counts("harmful", [row for row in rows if row.is_harmful])
    print_counts("harmless", [row for row in rows if not row.is_harmful])

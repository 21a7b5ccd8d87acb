"""Measures the onset's error, false warnings, and the score under "rollback" beside a well-tuned twin."""

import runpy
import sys
from pathlib import Path

from tests.corpora.runs.harness import RUNS, run_unwatched, run_watched


def report_diverging(path):
    program = runpy.run_path(str(path))
    default = run_watched(program["train"])
    rolled_back = run_watched(program["train"], on_fault="rollback")
    tuned_score = run_unwatched(program["train"], tuned=True)
    onset = "not found"
    if default.onset is not None:
        onset = f"{default.onset - program['ONSET']:+d} steps"
    score = "stopped"
    if rolled_back.score is not None:
        score = f"{rolled_back.score:.3f}"
    print(f"{path.stem}: onset {onset}; {rolled_back.rollbacks} rollbacks, score {score}, tuned {tuned_score:.3f}")


def report_noisy(path):
    run = run_watched(runpy.run_path(str(path))["train"])
    print(f"{path.stem}: {len(run.warnings)} warnings, {len(run.faults)} faults")


def main(folder=RUNS):
    for path in sorted(folder.glob("diverging/*.py")):
        report_diverging(path)
    for path in sorted(folder.glob("noisy/*.py")):
        report_noisy(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

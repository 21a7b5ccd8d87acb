"""`nanwatch report --html` on the full journals of 1,000 ranks of a model with 200 layers."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from nanwatch.storage.folder import create_private
from nanwatch.storage.journal import MEASURED, Journal, RunInfo

RANKS, LAYERS = 1000, 200


def main():
    with tempfile.TemporaryDirectory() as folder:
        peaks, flags = np.random.RandomState(0).rand(256, 2 * LAYERS), bytearray([MEASURED] * 2 * LAYERS)
        for rank in range(RANKS):
            journal = Journal(RunInfo(["", *map(str, range(1, LAYERS))], "Net", rank, RANKS, host="elsewhere"))
            for step, row in enumerate(peaks):
                journal.peaks[:], journal.flags[:] = row.astype("float32"), flags
                journal.append(step, 1.0, 0.1, np.nan)
            journal.move_to(create_private(Path(folder, f"rank{rank}-0.journal")))
        start = time.perf_counter()
        run = subprocess.run(
            [sys.executable, "-m", "nanwatch", "report", folder, "--html", Path(folder, "page.html")],
            capture_output=True,
        )
        assert run.returncode == 1, run.stderr
        print(f"{RANKS} ranks: {time.perf_counter() - start:.1f} s")

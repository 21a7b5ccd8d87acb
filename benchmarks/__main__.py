"""What nanwatch costs: `python -m benchmarks [SECTION...]`. Each section runs in a fresh process."""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile

SECTIONS = {
    "cpu": "steps",
    "flag": "flag",
    "memory": "memory",
    "diagnosis": "diagnosis",
    "report": "report",
    "accuracy": "accuracy",
    "remedies": "remedies",
    "gpu-stacks": "gpu_stacks",
    "gpu-parts": "gpu_paddle",
    "torch": "gpu_torch",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        importlib.import_module(f"benchmarks.{SECTIONS[args.here]}").main()
        return 0
    if set(args.sections) - set(SECTIONS):
        parser.error(f"choose from {', '.join(SECTIONS)}")
    failures = 0
    for section in args.sections or list(SECTIONS)[: None if shutil.which("nvidia-smi") else -3]:
        print(f"\n== {section}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            env = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": "1", **os.environ}
            failures += subprocess.call(
                [sys.executable, "-m", "benchmarks", "--here", section], env={**env, "NANWATCH_DIR": scratch}
            )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

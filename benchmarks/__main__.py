"""What nanwatch costs: `python -m benchmarks [SECTION...]`. Each section runs in a fresh process."""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile

CPU_SECTIONS = {
    "cpu": "steps",
    "flag": "flag",
    "memory": "memory",
    "diagnosis": "diagnosis",
    "report": "report",
    "accuracy": "accuracy",
    "remedies": "remedies",
    "divergence": "divergence",
    "audit": "audit_cost",
}
# These need more than Paddle, so they run only if they are named.
OTHER_SECTIONS = {
    "audit-t5": "audit_t5",
    "audit-real": "audit_real",
}
GPU_SECTIONS = {
    "gpu": "gpu_models",
}
SECTIONS = {**CPU_SECTIONS, **GPU_SECTIONS, **OTHER_SECTIONS}


def sections_for_this_machine():
    if shutil.which("nvidia-smi"):
        return {**CPU_SECTIONS, **GPU_SECTIONS}
    return CPU_SECTIONS


def environment(section, scratch):
    variables = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": "1"}
    if section == "gpu":
        variables["RIG_FAST"] = "1"  # where RIG_GPU_KERNELS is set, this puts whole models on the card
    return {**variables, **os.environ, "NANWATCH_DIR": scratch}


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
    for section in args.sections or sections_for_this_machine():
        print(f"\n== {section}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "benchmarks", "--here", section]
            failures += subprocess.call(command, env=environment(section, scratch))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

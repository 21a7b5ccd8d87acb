"""Builds the plug-in of a fake device, and runs its tests in a process that has loaded it."""

from tests.support import ROOT, run_on_second_device


def test_on_a_second_device():
    run_on_second_device(ROOT / "tests" / "second_device" / "checks.py")


def test_real_mixed_precision():
    run_on_second_device(ROOT / "tests" / "second_device" / "mixed_precision.py")

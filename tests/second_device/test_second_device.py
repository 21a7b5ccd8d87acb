"""Builds the plug-in of a fake device, and runs checks.py in a process that has loaded it."""

from tests.support import ROOT, run_on_second_device


def test_on_a_second_device():
    run_on_second_device(ROOT / "tests" / "second_device" / "checks.py")

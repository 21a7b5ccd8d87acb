"""Runs audit_types_checks.py on the plug-in device, where `auto_cast` is real."""

from tests.support import ROOT, run_on_second_device


def test_against_a_real_auto_cast():
    run_on_second_device(ROOT / "tests" / "tools" / "audit_types_checks.py")

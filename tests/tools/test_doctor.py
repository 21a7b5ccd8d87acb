"""`nanwatch doctor`: its findings, how it reads a wheel's GPU architectures, and its worker."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from nanwatch.commands import worker
from nanwatch.doctor.fatbin import Architectures, architectures_in
from nanwatch.doctor.findings import Machine, assess
from tests.support import command, write_script

OLD_WHEEL = Architectures(frozenset({61, 70, 75, 80, 86}), frozenset())

# The kinds of entry in a library's GPU code
PTX = 1
CUBIN = 2


def problems(**facts):
    """List the topics of the problems that a GPU machine with these facts has."""
    findings = assess(Machine("gpu:0", **facts))
    return [finding.topic for finding in findings if finding.is_problem]


def container_of(entries):
    """Put the header of a fatbin container before the bytes of its entries."""
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


@pytest.mark.parametrize(
    ("card", "usable"), [(60, False), (61, True), (72, True), (89, True), (90, False), (120, False)]
)
def test_the_wheels_architectures_against_the_cards(card, usable):
    found = problems(card="X", card_architecture=card, architectures=OLD_WHEEL)
    if usable:
        assert found == []
    else:
        assert found == ["architecture"]
    wheel_with_ptx = OLD_WHEEL._replace(ptx=frozenset({86}))
    assert wheel_with_ptx.can_drive(card) == (card != 60)


def test_versions_and_wheels():
    assert problems(built_cuda=(12, 3), driver_cuda=(11, 8)) == ["driver"]
    assert problems(built_cuda=(11, 8), driver_cuda=(11, 2)) == []
    assert problems(built_cudnn=(8, 9), cudnn=(8, 2)) == ["cudnn"]
    assert problems(built_cudnn=(9, 9), cudnn=(9, 5)) == []
    assert problems(wheels=["paddlepaddle 2.6.2", "paddlepaddle-gpu 2.6.2"]) == ["wheels"]


@pytest.mark.parametrize(("card", "override", "noted"), [(75, None, False), (80, None, True), (80, "0", False)])
def test_tf32(card, override, noted):
    machine = Machine("gpu:0", card_architecture=card, tf32_override=override)
    topics = [finding.topic for finding in assess(machine)]
    assert ("tf32" in topics) == noted


def test_architectures_are_read_from_a_library():
    entries = b""
    for kind, architecture in [(CUBIN, 70), (CUBIN, 86), (PTX, 86)]:
        entries += struct.pack("<H2xIQ12xI", kind, 32, 8, architecture) + bytes(8)
    padded_container = container_of(entries) + bytes(8)
    numbers = ", ".join(str(byte) for byte in padded_container * 2)
    Path("code.c").write_text(f'__attribute__((section(".nv_fatbin"))) const unsigned char code[] = {{{numbers}}};')
    subprocess.run(["gcc", "-shared", "-o", "library.so", "code.c"], check=True)
    assert str(architectures_in([Path("library.so")])) == "sm_70, sm_86 and PTX for compute_86"
    assert architectures_in([Path("code.c"), Path("absent.so")]) is None


def test_a_healthy_installation():
    run = command("doctor", "--device", "CPU")
    assert run.returncode == 0, run.stdout
    assert run.stdout.splitlines()[0] == "No problem found"


CRASH_IN_EXP = """
    import os, signal, sys
    if "doctor.ops:examine" in open("/proc/self/cmdline").read():
        import paddle
        paddle.exp = lambda x: os.kill(os.getpid(), signal.SIGSEGV)
"""


def test_a_crash_is_a_finding_and_so_is_a_second_wheel():
    write_script(CRASH_IN_EXP, "sitecustomize.py")
    Path("paddlepaddle_xpu-2.0.dist-info").mkdir()
    run = command("doctor", "--json", env={"PYTHONPATH": str(Path.cwd())})
    result = json.loads(run.stdout)
    assert run.returncode == 1
    assert result["ops"]["exp"] == "the process died of SIGSEGV"
    assert result["ops"]["add"] == "ok"
    assert [finding["topic"] for finding in result["findings"] if finding["is_problem"]] == ["wheels", "ops"]


def test_a_worker_that_dies_of_a_signal_with_no_name_is_described_by_its_number():
    assert worker.describe_status(-40) == "died of signal 40"


def test_a_worker_is_given_up_only_when_it_falls_silent():
    talker = "import sys, time; [(print(flush=True), time.sleep(0.1)) for _ in range(25)]; time.sleep(60)"
    with open("channel", "w") as channel, subprocess.Popen([sys.executable, "-c", talker], stdout=channel) as process:
        death = worker.wait_for(process, Path("channel"), patience=2)
        process.kill()
    assert death == "gave no answer for 2 s"
    assert Path("channel").read_text() == "\n" * 25


def test_code_for_one_card_alone_drives_no_later_one():
    entry = struct.pack("<H2xIQ12xI8xQ", CUBIN, 48, 0, 100, 0x1100011)  # as fatbinary 12.9 writes sm_100a
    Path("code").write_bytes(container_of(entry))
    section = ["--rename-section", ".data=.nv_fatbin"]
    subprocess.run(["objcopy", "-I", "binary", "-O", "elf64-little", *section, "code", "a.so"], check=True)
    architectures = architectures_in([Path("a.so")])
    assert str(architectures) == "sm_100a and no PTX"
    assert architectures.can_drive(100)
    assert not architectures.can_drive(103)

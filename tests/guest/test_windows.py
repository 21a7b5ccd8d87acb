"""What can be shown of Windows on another system."""

import json
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path

import pytest

import nanwatch
from nanwatch.cli import main
from nanwatch.commands.worker import describe_status
from nanwatch.doctor.fatbin import architectures_in
from nanwatch.storage.folder import create_private
from nanwatch.storage.journal import Journal, RunInfo
from tests.support import ROOT, Net, adam, batch, train


def test_no_file_is_open_or_mapped_when_it_is_deleted(monkeypatch):
    held, unlink = {}, Path.unlink

    def checking(path, *args, **kwargs):
        is_open = any(each.resolve() == path for each in Path("/proc/self/fd").iterdir())
        held[path.suffix] = is_open or str(path) in Path("/proc/self/maps").read_text()
        unlink(path, *args, **kwargs)

    monkeypatch.setattr(Path, "unlink", checking)
    model = Net(norm=True)
    with nanwatch.attach(model):
        train(model, adam(model), [batch()] * 2)
        model(batch())
    assert held == {".journal": False, ".stack": False}


def test_a_native_crash_is_called_one(capsys):
    journal = Journal(RunInfo([""], "Net"))
    journal.update_note(stack_file="rank0-1.stack")
    journal.move_to(create_private(Path("rank0-0.journal")))
    frames = [r"C:\Python311\Lib\site-packages\paddle\nn\layer\conv.py", r"C:\Python311\Lib\runpy.py", r"D:\train.py"]
    stack = "".join(f'  File "{file}", line 9 in forward\r\n' for file in frames)
    text = f"Windows fatal exception: access violation\r\n\r\nCurrent thread 0x1 (most recent call first):\r\n{stack}"
    Path("rank0-1.stack").write_bytes(text.encode())
    main(["report", ".", "--json"])
    (rank,) = json.loads(capsys.readouterr().out)["ranks"]
    assert (rank["ending"], rank["site"]) == ("access violation", r"D:\train.py:9 in forward")
    assert describe_status(0xC0000005) == "crashed with status 0xc0000005"


def test_architectures_are_read_from_a_dll():
    entry = struct.pack("<H2xIQ12xI", 2, 64, 8, 86) + bytes(40)
    Path("code").write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry)
    rename = ["--rename-section", ".data=.nv_fatb"]
    made = subprocess.run(["objcopy", "-I", "binary", "-O", "pei-x86-64", *rename, "code", "phi.dll"], check=False)
    if made.returncode:
        pytest.skip("this objcopy cannot write a Windows library")
    assert str(architectures_in([Path("phi.dll")])) == "sm_86 and no PTX"


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_core_is_standard_c_with_no_variable_length_array():
    flags = ["-std=c11", "-pedantic-errors", "-Werror=vla", "-Werror=pointer-arith", "-fsyntax-only"]
    sources = sorted((ROOT / "nanwatch" / "native").glob("*.c"))
    run = subprocess.run(["gcc", *flags, "-isystem", sysconfig.get_paths()["include"], *sources], capture_output=True)
    assert sources
    assert run.returncode == 0, run.stderr.decode()

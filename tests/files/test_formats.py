"""Files of every released format still open, and damaged ones get a message. Never change tests/samples."""

import contextlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanwatch import UnreadableFile
from nanwatch.cli import main
from nanwatch.comparison.recording import load_recording
from nanwatch.report.postmortem import read_run
from nanwatch.storage.bundle import read_bundle

SAMPLES = Path(__file__).parent.parent / "samples" / "v1"
BUNDLE = "run/step3-rank0"


def test_version_1_opens_whole(capsys):
    run = read_run(SAMPLES / "run")
    saved = json.loads((SAMPLES / BUNDLE / "report.json").read_text())
    read = {**run.faults[0].to_dict(), "path": saved["path"], "format": "nanwatch-report", "version": 1}
    assert {key: read[key] for key in saved} == saved
    assert (run.faults[0].cause.kind, run.faults[0].trials) == ("unknown", [])
    assert (run.journal.rows["step"].tolist(), run.ranks[0].ending, run.unreadable) == ([0, 1, 2, 3], "stopped", [])
    assert main(["replay", str(SAMPLES / BUNDLE)]) == 1
    assert "Math:" in capsys.readouterr().out
    assert main(["compare", str(SAMPLES / "step.rec"), "--against", "float64", "--json"]) == 0
    assert [op["skipped"] for op in json.loads(capsys.readouterr().out)["ops"]] == [None] * 6


def test_version_2_opens_whole(capsys, monkeypatch):
    folder = SAMPLES.with_name("v2")
    run = read_run(folder / "run")
    saved = json.loads((folder / BUNDLE / "report.json").read_text())
    read = {**saved, **run.faults[0].to_dict(), "path": saved["path"]}
    assert ({key: read[key] for key in saved}, saved["version"]) == (saved, 2)
    assert (run.faults[0].onset, run.faults[0].rollback) == (None, None)
    assert (run.skipped, run.rescues[0].files, run.unreadable) == (1, ["rescue.pdopt", "rescue.pdparams"], [])
    monkeypatch.setenv("NANWATCH_LANG", "zh")
    assert main(["replay", str(folder / BUNDLE)]) == 1
    assert "log_sigmoid(-x) 代替" in capsys.readouterr().out


def test_version_3_opens_whole():
    folder = SAMPLES.with_name("v3")
    fault = read_run(folder / "run").main_fault
    saved = json.loads((folder / "run" / "step3-rank0" / "report.json").read_text())
    read = {**saved, **fault.to_dict(), "path": saved["path"]}
    assert ({key: read[key] for key in saved}, saved["version"]) == (saved, 3)
    assert (fault.term, fault.samples[0].name, fault.stack[-1].function) == ("depth", "scene_6.npz", "mean_log")
    tensors = fault.tensors()
    assert (tensors.inputs[0].min(), tensors.output.min()) == (0, float("-inf"))
    assert main(["replay", fault.path]) == 1


@pytest.mark.parametrize("name", ["rank0-0.rescue.json", "rank0-2.faults.jsonl", "step3-rank0/report.json"])
@settings(max_examples=100)
@given(place=st.integers(0, 1 << 16), byte=st.sampled_from(b'"{[,:0x\n'))
def test_damaged_files_of_version_2(name, place, byte):
    shutil.copytree(SAMPLES.with_name("v2") / "run", "damaged", dirs_exist_ok=True)
    content = bytearray(Path("damaged", name).read_bytes())
    content[place % len(content)] = byte
    Path("damaged", name).write_bytes(content)
    assert quietly("report", "damaged")[0] in (1, 2)


def quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return main(list(arguments)), errors.getvalue()


def read_everything(name):
    if name.endswith("pdparams"):
        assert quietly("scan", f"copy/{name}")[0] in (0, 1, 2)
        return
    with contextlib.suppress(UnreadableFile):
        if name.endswith("rec"):
            load_recording(Path("copy", name))
        else:
            read_bundle(Path("copy", BUNDLE))
    if name.endswith(("journal", "report.json")):
        for options in (["--html", "page.html"], ["--json"]):
            status, errors = quietly("report", "copy/run", *options)
            assert (status in (0, 1, 2), errors) == (True, "")


@pytest.fixture(autouse=True)
def copy():
    shutil.copytree(SAMPLES, "copy")


FILES = [
    "run/rank0-0.journal",
    f"{BUNDLE}/report.json",
    f"{BUNDLE}/bundle.json",
    f"{BUNDLE}/data.npz",
    "step.rec",
    "model.pdparams",
]
places = st.one_of(st.integers(0, 100), st.integers(8192, 9200), st.integers(0, 1 << 16))


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=150)
@given(edits=st.lists(st.tuples(places, st.binary(min_size=1, max_size=8)), max_size=4), cut=st.none() | places)
def test_damaged_bytes(name, edits, cut):
    content = bytearray((SAMPLES / name).read_bytes())
    for place, replacement in edits:
        content[place % len(content) : place % len(content) + len(replacement)] = replacement
    if cut is not None:
        content = content[: cut % len(content)]
    Path("copy", name).write_bytes(content)
    read_everything(name)


ODD = [None, True, -1, 10**30, 10**400, 1e308, "nan", "", "\ud800", [], [[]], [-1.5], {}, {"input": 99}, {"tuple": 3}]


def paths_in(node):
    """List the container and the key of every value in JSON data."""
    items = ()
    if isinstance(node, dict):
        items = node.items()
    elif isinstance(node, list):
        items = enumerate(node)
    paths = []
    for key, item in items:
        paths.append((node, key))
        paths += paths_in(item)
    return paths


@pytest.mark.parametrize("name", [f"{BUNDLE}/report.json", f"{BUNDLE}/bundle.json", "step.rec"])
@settings(max_examples=300)
@given(place=st.integers(0, 1 << 16), value=st.sampled_from(ODD))
def test_valid_json_with_wrong_contents(name, place, value):
    members = {}
    if name == "step.rec":
        with zipfile.ZipFile(SAMPLES / name) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        data = json.loads(members["recording.json"])
    else:
        data = json.loads((SAMPLES / name).read_text())
    owner, key = paths_in(data)[place % len(paths_in(data))]
    owner[key] = value
    Path("copy", name).write_text(json.dumps(data))
    if members:
        with zipfile.ZipFile(Path("copy", name), "w") as archive:
            for member, content in {**members, "recording.json": json.dumps(data)}.items():
                archive.writestr(member, content)
    read_everything(name)


def test_newer_files_say_so():
    for name in ("report.json", "bundle.json"):
        path = Path("copy", BUNDLE, name)
        path.write_text(json.dumps({**json.loads(path.read_text()), "version": 9}))
    journal = Path("copy/run/rank0-0.journal")
    journal.write_bytes(journal.read_bytes()[:8] + b"\x09" + journal.read_bytes()[9:])
    status, errors = quietly("report", "copy/run")
    assert (status, errors.count("format 9 is newer than this nanwatch reads")) == (2, 2)
    assert "bundle format 9 is newer" in quietly("replay", f"copy/{BUNDLE}")[1]


def test_oversized_files_say_so():
    with open(Path("copy", BUNDLE, "bundle.json"), "wb") as file:
        file.truncate(1 << 30)
    assert "larger than the 64 MiB" in quietly("replay", f"copy/{BUNDLE}")[1]
    with zipfile.ZipFile("bomb.rec", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("recording.json", bytes(50 << 20))
    assert "too large" in quietly("compare", "bomb.rec")[1]


@pytest.mark.parametrize("verb", ["report", "replay", "scan", "compare"])
@pytest.mark.parametrize("path", ["absent", "empty", "foreign.txt"])
def test_the_wrong_path_gets_one_line(verb, path):
    Path("empty").mkdir()
    Path("foreign.txt").write_text("hello")
    status, errors = quietly(verb, path)
    assert (status, errors.count("\n"), errors.startswith(f"nanwatch {verb}: {path}: ")) == (2, 1, True)

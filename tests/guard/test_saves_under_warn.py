"""Under "warn" a poisoned save goes ahead, and the clean checkpoint that it replaces is kept."""

import os
from pathlib import Path

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.storage.checkpoints.contents import scan_file
from tests.support import Net, adam, batch, train


@pytest.fixture(autouse=True)
def always_warns(warned):
    yield
    assert warned()


def run(save, on_fault="warn"):
    """Save after each of four steps. The third ruins the weights. Return the watch, and the last clean files."""
    model = Net()
    optimizer = adam(model)
    with nanwatch.attach(model, on_fault=on_fault) as watch:
        for number in range(4):
            train(model, optimizer, [batch(number, poison=np.nan if number == 2 else None)])
            save(model, optimizer)
            if number == 1:
                clean = files()
    return watch, clean


def files():
    return {path.as_posix(): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def weights_first(model, optimizer):
    paddle.save(model.state_dict(), "out/latest.pdparams")
    paddle.save(optimizer.state_dict(), "out/latest.pdopt")
    paddle.save({"updates": paddle.randint(1 << 30).item()}, "out/latest.pdstates")


def optimizer_first(model, optimizer):
    paddle.save(optimizer.state_dict(), "out/latest.pdopt")
    paddle.save(model.state_dict(), "out/latest.pdparams")


def in_one_file(model, optimizer):
    paddle.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "out/latest.ckpt")


def by_a_rename(model, optimizer):
    paddle.save(model.state_dict(), "out/partial")
    os.replace("out/partial", "out/latest.pdparams")


@pytest.mark.parametrize("save", [weights_first, optimizer_first, in_one_file, by_a_rename])
def test_the_clean_checkpoint_is_kept_whole_and_named(save, capsys):
    _, clean = run(save)
    kept = {name.replace("-clean", ""): content for name, content in files().items() if "-clean" in name}
    assert kept == clean
    assert any(scan_file(Path(name)).bad for name in clean)
    assert capsys.readouterr().err.count("is kept as out/latest-clean.") == 1


def test_the_copy_becomes_the_last_checkpoint_and_a_later_run_leaves_it():
    watch, _ = run(weights_first)
    assert watch.faults[-1].last_checkpoint == os.path.abspath("out/latest-clean.pdparams")
    first_copy = files()["out/latest-clean.pdstates"]
    run(weights_first)
    assert files()["out/latest-clean.pdstates"] == first_copy
    assert "out/latest-clean-2.pdparams" in files()


def test_a_poisoned_file_is_not_kept_as_clean():
    model = Net()
    with nanwatch.attach(model, on_fault="warn"):
        train(model, adam(model), [batch(poison=np.nan)])
        paddle.save(model.state_dict(), "out/latest.pdparams")
    with nanwatch.attach(model, on_fault="warn") as watch:
        paddle.save(model.state_dict(), "out/latest.pdparams")
    assert (list(files()), watch.faults[-1].last_checkpoint) == (["out/latest.pdparams"], None)


@pytest.mark.parametrize("answer", ["raise", "skip"])
def test_a_callable_is_asked_at_the_save(answer):
    def policy(fault):
        return answer if "save" in fault.harm else "warn"

    with pytest.raises(nanwatch.NonFiniteError) as stop:
        run(weights_first, policy)
    assert "Nothing was written" in stop.value.fault.state
    assert not scan_file(Path("out/latest.pdparams")).bad

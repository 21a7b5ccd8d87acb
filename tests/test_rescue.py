"""What a stop or a crash leaves behind when it ends the process."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.cli import main
from nanwatch.guard import crash, lifecycle
from tests.support import Net, adam, batch, command, python, state, train, write_script


@pytest.fixture
def die_of(monkeypatch):
    """Runs a function, and then the exit handler, as Python does after an exception that nobody catches."""

    def die(function):
        with pytest.raises(Exception) as caught:
            function()
        monkeypatch.setattr(crash, "uncaught_exception", lambda: caught.value)
        lifecycle.at_exit()
        return caught.value

    return die


def trained(function=paddle.tanh, steps=3):
    """Paddle's names for the weights are keys of the optimizer's state."""
    with paddle.utils.unique_name.guard():
        model = Net(function, norm=True)
        optimizer = adam(model)
        train(model, optimizer, [batch(seed) for seed in range(steps)])
    return model, optimizer


def watched(last_step, function=paddle.tanh, **options):
    def run():
        with paddle.utils.unique_name.guard():
            model = Net(function, norm=True)
            optimizer = adam(model)
            with nanwatch.attach(model, **options):
                train(model, optimizer, [batch(seed) for seed in range(3)])
                last_step(model, optimizer)

    return run


def rescued(name="rescue"):
    (path,) = Path().rglob(f"{name}.pdparams")
    with paddle.utils.unique_name.guard():
        model = Net(norm=True)
        optimizer = adam(model)
        model.set_state_dict(paddle.load(str(path)))
        optimizer.set_state_dict(paddle.load(str(path.with_suffix(".pdopt"))))
        train(model, optimizer, [batch(3)])
    return state(model, optimizer)


def bad_batch(model, optimizer):
    train(model, optimizer, [batch(poison=np.nan)])


def label_out_of_range(model, optimizer):
    labels = paddle.to_tensor([0, 1, 0, 7, 0, 1])
    paddle.nn.functional.cross_entropy(model(batch(9)), labels)


def raising_on_nan(model, optimizer):
    p = paddle.nn.functional.sigmoid(model(batch(poison=np.nan)))
    paddle.nn.functional.binary_cross_entropy(p, paddle.ones_like(p))


@pytest.mark.parametrize("last_step", [bad_batch, label_out_of_range, raising_on_nan])
def test_a_resumed_run_equals_its_twin(last_step, die_of, capfd):
    die_of(watched(last_step))
    assert capfd.readouterr().err.count("To resume: model.set_state_dict(") == 1
    assert rescued() == state(*trained(steps=4))
    assert not list(Path().rglob("*.part"))
    main(["report"])
    assert "The state at step 3 is finite, and was saved" in capfd.readouterr().out


def test_a_caught_stop_or_the_keyword_leaves_no_rescue(die_of):
    with pytest.raises(nanwatch.NonFiniteError):
        watched(bad_batch)()
    lifecycle.at_exit()
    die_of(watched(bad_batch, rescue=False))
    assert not list(Path().rglob("*rescue*"))


def test_harmed_weights_are_not_rescued(die_of, capfd):
    def ruin(model, optimizer):
        optimizer.set_lr(float("inf"))
        train(model, optimizer, [batch(), batch()])

    die_of(watched(ruin))
    assert "No rescue checkpoint: " in capfd.readouterr().err
    assert not list(Path().rglob("*.pd*"))


def test_a_full_disk_costs_one_line(die_of, capfd, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    die_of(watched(bad_batch))
    assert capfd.readouterr().err.count("rescue checkpoint") == 1
    assert not list(Path().rglob("*.pd*"))


def test_weights_that_were_diverging_are_said_to_be(die_of, capfd, warned):
    def diverge():
        model = paddle.nn.Linear(4, 1)
        with nanwatch.attach(model):
            train(model, paddle.optimizer.SGD(2.0, parameters=model.parameters()), [batch()] * 100)

    die_of(diverge)
    warned()
    assert "It had been diverging" in capfd.readouterr().err


@pytest.mark.parametrize("bundle_data", [True, False])
def test_the_batch_of_a_crashed_step_is_kept(bundle_data, die_of, capfd):
    die_of(watched(label_out_of_range, bundle_data=bundle_data))
    files = list(Path().rglob("*.batch.npz"))
    assert ("The last batch" in capfd.readouterr().err, len(files)) == (bundle_data, bundle_data)
    for path in files:
        with np.load(path) as kept:
            assert (kept["labels"].tolist(), kept["x"].tolist()) == ([0, 1, 0, 7, 0, 1], batch(9).tolist())


def test_an_unrelated_exception_comes_before_earlier_skips(die_of, capfd, warned):
    def skip_then_fail(model, optimizer):
        bad_batch(model, optimizer)
        raise KeyError("lost")

    die_of(watched(skip_then_fail, on_fault="skip"))
    warned()
    assert "post-mortem" in capfd.readouterr().err
    main(["report"])
    lines = capfd.readouterr().out.splitlines()
    assert lines[0] == "The run raised KeyError: 'lost' at step 4, between passes"
    assert (lines[-1].startswith("  Next: read the traceback"), "  1 of 4 steps were skipped." in lines) == (True, True)


def test_a_real_exit_from_another_folder_under_nanwatch_run():
    Path("elsewhere").mkdir()
    script = write_script("""
        import os, numpy as np
        from tests.support import Net, adam, batch, train
        os.chdir("elsewhere")
        model = Net()
        train(model, adam(model), [batch(), batch(poison=np.nan)])
    """)
    assert command("run", script).returncode == 1
    assert sorted(path.name for path in Path("nanwatch_runs").glob("*/rescue*")) == ["rescue.pdopt", "rescue.pdparams"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_in_a_loaders_thread_is_named(workers):
    script = write_script(f"""
        import os, signal, threading, numpy as np, paddle, nanwatch

        class Images(paddle.io.Dataset):
            def __len__(self):
                return 64

            def __getitem__(self, index):
                if index == 40:
                    raise ValueError("cannot decode image_40.jpg")
                return np.ones(4, "float32")

        def end_soon(event, usual=threading.excepthook):  # Paddle may hang from here on
            timer = threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM))
            timer.start()

        threading.excepthook = end_soon
        model = paddle.nn.Linear(4, 1)
        nanwatch.attach(model)
        for x in paddle.io.DataLoader(Images(), batch_size=1, num_workers={workers}):
            model(x).mean().backward()
    """)
    python(script)
    rank = json.loads(command("report", "--json").stdout)["ranks"][0]
    assert "cannot decode image_40.jpg" in rank["loader_exception"]

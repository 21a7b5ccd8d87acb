"""What a stop or a crash leaves behind when it ends the process."""

import io
import json
import os
import pickle
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.cli import main
from nanwatch.framework.state_files import write_state
from nanwatch.guard import lifecycle
from nanwatch.guard.exit import tracebacks
from tests.ranks.test_ranks import launch
from tests.support import Net, adam, batch, command, python, state, train, write_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or sets a limit that only Linux keeps")


@pytest.fixture
def die_of(monkeypatch):
    """Runs a function, and then the exit handler, as Python does after an exception that nobody catches."""

    def die(function):
        with pytest.raises(Exception) as caught:
            function()
        monkeypatch.setattr(tracebacks, "uncaught_exception", lambda: caught.value)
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


def diverging_run(states, **options):
    """Its rate is too high from step 40. It fills `states` with the state before each step."""

    def run():
        with paddle.utils.unique_name.guard():
            model = Net(lambda x: x, norm=True)
            schedule = paddle.optimizer.lr.PiecewiseDecay([40], [0.01, 3.0])
            optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())
            nanwatch.attach(model, **options)
            try:
                for step in range(100):
                    states.append(state(model, optimizer))
                    train(model, optimizer, [batch(step)])
                    schedule.step()
            finally:
                states.append(state(model, optimizer))

    return run


def test_after_a_divergence_the_rescue_holds_the_newest_snapshot_from_before_it(die_of, capfd, warned):
    states = []
    die_of(diverging_run(states))
    warned()
    printed = capfd.readouterr().err
    assert re.search(r"Training blew up near step 4\d, so the state at step 32 was saved", printed)
    with paddle.utils.unique_name.guard():
        model = Net(lambda x: x, norm=True)
        optimizer = paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.0, 1), parameters=model.parameters())
        train(model, optimizer, [batch()])
    (code,) = re.findall("To resume: (.*)", printed)
    exec(code)
    assert state(model, optimizer) == states[32]
    assert states[-1] == states[-2]  # the program still has the state from before the faulty step


def test_with_no_snapshot_the_wreck_is_not_offered_as_the_way_to_resume(die_of, capfd, warned):
    die_of(diverging_run([], snapshot_limit=0))
    warned()
    printed = capfd.readouterr().err
    assert "Do not resume from this state" in printed
    assert "To resume" not in printed
    assert [path.name for path in Path().rglob("*.pdparams")] == ["rescue-diverged.pdparams"]
    main(["scan", "."])
    assert "No checkpoint is clean" in capfd.readouterr().out


@pytest.mark.parametrize("bundle_data", [True, False])
def test_the_batch_of_a_crashed_step_is_kept(bundle_data, die_of, capfd):
    die_of(watched(label_out_of_range, bundle_data=bundle_data))
    files = list(Path().rglob("*.batch.npz"))
    assert ("The last batch" in capfd.readouterr().err, len(files)) == (bundle_data, bundle_data)
    for path in files:
        with np.load(path) as kept:
            assert (kept["labels"].tolist(), kept["x"].tolist()) == ([0, 1, 0, 7, 0, 1], batch(9).tolist())


def test_a_crashed_batch_has_the_indices_of_the_whole_data_set(die_of):
    def crash(model, optimizer):
        rows = paddle.io.TensorDataset([batch()])
        for (inputs,) in paddle.io.DataLoader(paddle.io.Subset(rows, [4, 1]), batch_size=2):
            model(inputs).reshape([7, 7])

    die_of(watched(crash))
    (path,) = Path().rglob("*.batch.npz")
    with np.load(path) as kept:
        assert kept["data_set_index"].tolist() == [4, 1]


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


def files():
    return sorted(path.name for path in Path().rglob("rescue*"))


def saved(name="rescue.pdparams"):
    (path,) = Path().rglob(name)
    return paddle.load(str(path))


def resume(printed, **variables):
    (code,) = re.findall(r"To resume: (.*)", printed)
    exec(code, {"paddle": paddle}, variables)


def values(tensors):
    return [each.numpy().tobytes() for each in tensors]


def is_all_finite():
    return main(["scan", "nanwatch_runs"]) == 0


# It holds every trained weight.

MARGIN_LOSS = """
    import sys, numpy as np, paddle, nanwatch
    from paddle import nn

    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(4, 4)
            self.blocks = [nn.Linear(4, 4), {"norm": nn.BatchNorm1D(4)}]

        def forward(self, x):
            return self.blocks[1]["norm"](self.blocks[0](self.first(x)))

    is_resumed = sys.argv[1] == "resume"
    paddle.seed(int(is_resumed))
    model, head, centres = nn.Sequential(Stack()), nn.Linear(4, 3), paddle.create_parameter([3, 7], "float32")
    groups = [{"params": model.parameters() + model[0].blocks[0].parameters()}, {"params": head.parameters()}]
    adam = paddle.optimizer.Adam(0.1, parameters=groups)
    for_centres = paddle.optimizer.Momentum(0.1, parameters=[centres])

    def step(number, factor=1.0):
        x = paddle.to_tensor(np.random.RandomState(number).randn(6, 4).astype("float32"))
        (head(model(x * factor)) @ centres).square().mean().backward()
        for each in (adam, for_centres):
            each.step()
            each.clear_grad()

    if is_resumed:
        exec(sys.argv[2])
    else:
        if sys.argv[1] != "unwatched":
            nanwatch.attach(model, [adam, for_centres] if sys.argv[1] == "given" else None)
        for number in range(3):
            step(number)
    step(3, 1.0 if sys.argv[1] in ("resume", "twin") else np.nan)
    layers = [model, head, model[0].blocks[0], model[0].blocks[1]["norm"]]
    print([each.tolist() for each in [centres, *(weight for layer in layers for weight in layer.parameters())]])
"""


@pytest.mark.parametrize("optimizers", ["given", "seen", "unwatched"])
def test_the_printed_code_restores_every_trained_weight_in_a_fresh_process(optimizers):
    script = write_script(MARGIN_LOSS)
    stopped = command("run", script, optimizers) if optimizers == "unwatched" else python(script, optimizers)
    (code,) = re.findall(r"To resume: (.*)", stopped.stderr)
    resumed = python(script, "resume", code)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout == python(script, "twin").stdout


def test_a_model_that_loads_by_rules_of_its_own_is_restored(die_of, capfd):
    class Wrapper(nn.Layer):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 2)

        def forward(self, x):
            return self.inner(x)

        def set_state_dict(self, state):
            return self.inner.set_state_dict(state)

    model = Wrapper()
    die_of(lambda: stop_after_training(model))
    fresh = Wrapper()
    resume(capfd.readouterr().err, model=fresh, optimizer=adam(fresh))
    assert state(fresh) == state(model)


def stop_after_training(model, optimizer=None, between=lambda: None):
    optimizer = optimizer or adam(model)
    with nanwatch.attach(model):
        train(model, optimizer, [batch(0), batch(1)])
        between()
        train(model, optimizer, [batch(2), batch(poison=np.nan)])


# It holds them as of the step that it names.


def load_zeros(model):
    model.set_state_dict({name: paddle.zeros_like(each) for name, each in model.state_dict().items()})


def cast(model):
    model.to(dtype="float64")


def negate_by_data(model):
    model.first.weight.data = -model.first.weight.detach()


def crash_between_steps(model, optimizer):
    raise KeyError("label")


def inside_with(model, work, clean_up):
    with nanwatch.attach(model):
        try:
            work()
        finally:
            clean_up()


def outside_with(model, work, clean_up):
    try:
        with nanwatch.attach(model):
            work()
    finally:
        clean_up()


def bare(model, work, clean_up):
    nanwatch.attach(model)
    try:
        work()
    finally:
        clean_up()


def wrapped(model, work, clean_up):
    def fit():
        try:
            work()
        except Exception as error:
            clean_up()
            raise RuntimeError("training failed") from error

    with nanwatch.attach(model):
        fit()


def in_a_callee(model, work, clean_up):
    class CleansUp:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            clean_up()

    def fit():
        with CleansUp():
            work()

    with nanwatch.attach(model):
        fit()


@pytest.mark.parametrize("overwrite", [load_zeros, cast, negate_by_data])
@pytest.mark.parametrize("program", [inside_with, outside_with, bare, wrapped, in_a_callee])
@pytest.mark.parametrize("last_step", [bad_batch, crash_between_steps])
def test_a_step_is_named_only_for_its_own_state(last_step, program, overwrite, die_of, capfd):
    model, optimizer = trained(steps=0)

    def work():
        train(model, optimizer, [batch(seed) for seed in range(3)])
        last_step(model, optimizer)

    die_of(lambda: program(model, work, lambda: overwrite(model)))
    printed = capfd.readouterr().err
    is_real = last_step is bad_batch or program is outside_with
    assert (values(saved().values()) == state(trained()[0])) == is_real
    assert ("The state at step 3" in printed, "as the program left it" in printed) == (is_real, not is_real)
    assert ("To resume" in printed) == (is_real or overwrite is not cast)


def test_a_crash_before_the_update_names_the_step_that_lacks_it(die_of, capfd):
    def crash_after_backward(model, optimizer):
        model(batch()).mean().backward()
        raise KeyError("log")

    die_of(watched(crash_after_backward))
    assert "The state at step 3 " in capfd.readouterr().err


def test_training_in_an_except_block_is_not_lost(die_of):
    model, optimizer = trained(steps=0)

    def run():
        nanwatch.attach(model)
        try:
            train(model, optimizer, [batch(0), batch(poison=np.nan)])
        except nanwatch.NonFiniteError:
            optimizer.clear_grad()
            train(model, optimizer, [batch(1), batch(2)])
            crash_between_steps(model, optimizer)

    die_of(run)
    assert values(saved().values()) == state(trained()[0])


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def unnamed_files():
    targets = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [target for target in targets if target.startswith(os.getcwd()) and target.endswith("(deleted)")]


@on_linux
def test_caught_stops_hold_no_disk_and_write_the_state_only_once(die_of):
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 3072))  # 36 MiB with Adam's state
    optimizer = adam(model, 1e-6)
    seen = []

    def run():
        with nanwatch.attach(model, bundle_limit=1024):
            train(model, optimizer, [batch()])
            for _ in range(3):
                before = bytes_written()
                try:
                    bad_batch(model, optimizer)
                except nanwatch.NonFiniteError:
                    optimizer.clear_grad()
                seen.append((bytes_written() - before > 30 << 20, unnamed_files(), files()))
            bad_batch(model, optimizer)

    die_of(run)
    assert seen == [(True, [], []), (False, [], []), (False, [], [])]
    assert values(saved().values()) == state(model)


def test_an_exception_with_a_rescue_can_be_pickled(die_of):
    error = die_of(watched(crash_between_steps))
    assert (pickle.loads(pickle.dumps(error)).args, len(files())) == (("label",), 2)


DELETES_ITS_MODEL = """
import gc, numpy as np, paddle, nanwatch
model = paddle.nn.Linear(4, 4)
optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
nanwatch.attach(model)
try:
    for value in (1.0, 2.0, np.nan):
        model(paddle.full([2, 4], value)).mean().backward()
        optimizer.step()
finally:
    del model, optimizer
    gc.collect()
"""


def test_a_model_that_a_finally_block_deletes():
    assert "The state at step 2 is finite, and was saved" in python(write_script(DELETES_ITS_MODEL)).stderr
    assert len(list(Path().rglob("rescue.pd*"))) == 2


# It saves the finite parts.


def test_one_bad_moment_costs_only_the_state_of_its_weight(die_of, capfd):
    model, optimizer = trained(steps=0)

    def run():
        with paddle.utils.unique_name.guard(), nanwatch.attach(model, optimizer):
            train(model, optimizer, [batch(seed) for seed in range(3)])
            (model(batch()).mean() + (model.last.bias * 1e25).sum()).backward()  # its square overflows
            optimizer.step()

    die_of(run)
    printed = capfd.readouterr().err
    assert "A part of the state at step 4 was saved" in printed
    assert "The optimizer's state for last.bias is not finite and was left out. Zeros" in printed
    assert is_all_finite()
    moments = {name: each for name, each in optimizer.state_dict().items() if "moment" in name}
    changed = [name for name, each in moments.items() if values([each]) != values([saved("*.pdopt")[name]])]
    assert changed == [name for name in moments if name.startswith(model.last.bias.name)]
    with paddle.utils.unique_name.guard():
        fresh = Net(norm=True)
        fresh_optimizer = adam(fresh)
        resume(printed, model=fresh, optimizer=fresh_optimizer)
        assert state(fresh) == state(model)
        train(fresh, fresh_optimizer, [batch()])
    assert float((fresh.last.bias - model.last.bias).abs().max()) < 0.1


def test_a_bad_master_weight_is_made_again(die_of, capfd):
    def build():
        model = nn.Linear(4, 2)
        model.to(dtype="bfloat16")
        return model, paddle.optimizer.SGD(0.1, parameters=model.parameters(), multi_precision=True)

    def step(model, optimizer):
        sum(each.astype("float32").square().sum() for each in model.parameters()).backward()
        optimizer.step()

    def run():
        model, optimizer = build()
        with nanwatch.attach(model):
            step(model, optimizer)
            optimizer.state_dict()["master_weights"][model.bias.name].set_value(np.full(2, np.nan, "float32"))
            raise KeyError("label")

    with paddle.utils.unique_name.guard():
        die_of(run)
    printed = capfd.readouterr().err
    assert ("The master weights of bias" in printed, len(saved("*.pdopt")["master_weights"])) == (True, 1)
    with paddle.utils.unique_name.guard():
        model, optimizer = build()
        resume(printed, model=model, optimizer=optimizer)
        step(model, optimizer)
    assert [bool(each.isfinite().all()) for each in optimizer.state_dict()["master_weights"].values()] == [True] * 2


def test_a_bad_buffer_is_left_out_and_a_mask_is_kept(die_of, capfd):
    def build():
        model = Net()
        model.register_buffer("mask", paddle.to_tensor([0.0, -np.inf]))
        model.register_buffer("total", paddle.zeros([2]))
        return model

    model = build()

    def run():
        with nanwatch.attach(model):
            train(model, adam(model), [batch()])
            model.total.get_tensor().set(np.full(2, np.inf, "float32"), paddle.CPUPlace())
            raise KeyError("label")

    die_of(run)
    printed = capfd.readouterr().err
    assert "not finite and were left out: total. After you resume" in printed
    assert set(model.state_dict()) - set(saved()) == {"total"}
    fresh = build()
    resume(printed, model=fresh, optimizer=adam(fresh))
    assert values(fresh.parameters()) == values(model.parameters())


def test_no_resume_is_offered_without_every_weight(die_of, capfd):
    def ruin_one(model, optimizer):
        model.last.bias.set_value(np.full(2, np.nan, "float32"))
        train(model, optimizer, [batch()])

    die_of(watched(ruin_one))
    printed = capfd.readouterr().err
    assert ("not finite and were left out: last.bias. The run cannot resume" in printed, "To resume" in printed) == (
        True,
        False,
    )
    assert files() == ["rescue-incomplete.pdopt", "rescue-incomplete.pdparams"]
    assert set(Net(norm=True).state_dict()) - set(saved("*.pdparams")) == {"last.bias"}


def wide():
    """4 MiB of weights."""
    return nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024))


def test_it_takes_at_most_half_of_the_free_disk(die_of, capfd, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=40 << 20))
    die_of(lambda: stop_after_training(nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 2048))))
    printed = capfd.readouterr().err
    assert "needs 25 MiB, but is allowed to use only 20 of the 40 MiB" in printed
    assert (files(), "pdopt" in printed) == (["rescue.pdparams"], False)


@on_linux
@pytest.mark.parametrize(("limit", "expected"), [(6 << 20, ["rescue.pdparams"]), (2 << 20, [])])
def test_a_write_that_fails_costs_only_its_own_file(limit, expected, die_of, capfd):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        die_of(lambda: stop_after_training(wide()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (files(), unnamed_files(), "File too large" in capfd.readouterr().err) == (expected, [], True)


# Its files


def described(node):
    if isinstance(node, dict):
        return {key: described(item) for key, item in node.items()}
    if paddle.is_tensor(node):
        return node.name, node.dtype, node.shape, node.numpy().tobytes()
    return node


def states_to_save():
    model = Net(norm=True)
    schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer = adam(model, schedule)
    train(model, optimizer, [batch()])
    grid = paddle.arange(6).reshape([2, 3])
    odd = {kind: grid.astype("float32").astype(kind) for kind in ("bfloat16", "float16", "bool", "complex64")}
    odd.update(scalar=paddle.to_tensor(1.5), empty=paddle.zeros([0, 3]), strided=grid.t())
    masters = {"master_weights": {model.last.bias.name: model.last.bias.clone()}}
    moments = optimizer.state_dict()
    return [model.state_dict(), odd, moments, {**moments, **masters}, {**moments, **odd, "last_epoch": 3}]


def test_a_file_loads_and_scans_as_that_of_paddle_save(capfd):
    for content in states_to_save():
        seen = []
        for is_ours in (False, True):
            with open("state.pdparams", "wb") as file:
                buffer = io.BytesIO()
                write_state(content, buffer) if is_ours else paddle.save(content, buffer)
                file.write(buffer.getvalue())
            status = main(["scan", "state.pdparams"])
            seen.append(
                (described(paddle.load("state.pdparams", keep_name_table=True)), status, capfd.readouterr().out)
            )
        assert seen[1] == seen[0]


@on_linux
def test_it_needs_little_more_memory_than_the_largest_tensor():
    script = write_script("""
        import atexit, re

        def size(name):
            return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

        atexit.register(lambda: print(size("VmHWM") - before))
        import paddle, nanwatch
        model = paddle.nn.Sequential(*[paddle.nn.Linear(2048, 2048) for _ in range(4)])  # 16 MiB each
        optimizer = paddle.optimizer.Adam(1e-6, parameters=model.parameters())
        nanwatch.attach(model, optimizer)
        model(paddle.ones([2, 2048])).mean().backward()
        optimizer.step()
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # resets the peak
        before = size("VmRSS")
        raise KeyError("label")
    """)
    assert int(python(script).stdout) < 28
    assert files() == ["rescue.pdopt", "rescue.pdparams"]


def test_where_a_file_cannot_be_linked_it_is_copied(die_of, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", getattr(os, "O_DIRECTORY", 0), raising=False)  # as an old kernel reads it
    model = wide()
    die_of(lambda: stop_after_training(model))
    assert (files(), values(saved().values())) == (["rescue.pdopt", "rescue.pdparams"], state(model))


@on_linux
@pytest.mark.parametrize(
    ("name", "event", "expected"),
    [
        ("SIGKILL", "open", []),
        ("SIGINT", "open", []),
        ("SIGTERM", "os.link", ["rescue.pdopt", "rescue.pdparams"]),
        ("SIGINT", "os.link", ["rescue.pdopt", "rescue.pdparams"]),
    ],
)
def test_a_signal_leaves_all_the_files_or_none(name, event, expected):
    """It comes as the second file is begun, or is about to get its name."""
    script = write_script(f"""
        import os, signal, sys, numpy as np, nanwatch
        from tests.support import Net, adam, batch, train
        seen = []

        def listen(event, arguments):
            if event == {event!r} and (event == "os.link" or arguments[2] & os.O_TMPFILE == os.O_TMPFILE):
                seen.append(event)
                if len(seen) == 2:
                    signal.raise_signal(signal.{name})

        sys.addaudithook(listen)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
        model = Net()
        nanwatch.attach(model)
        train(model, adam(model), [batch(), batch(poison=np.nan)])
    """)
    done = python(script)
    assert done.returncode == -getattr(signal, name) or "KeyboardInterrupt" in done.stderr
    assert files() == expected


# What it does without


@pytest.mark.parametrize("is_given", [True, False])
def test_there_is_none_before_the_first_update(is_given, die_of):
    model, optimizer = trained(steps=0)

    def accumulate():
        with nanwatch.attach(model, optimizer if is_given else None):
            for inputs in (batch(0), batch(1), batch(poison=np.nan)):
                model(inputs).mean().backward()

    die_of(accumulate)
    assert files() == []


def test_an_update_by_hand_counts(die_of):
    model = Net()

    def run():
        with nanwatch.attach(model):
            for inputs in (batch(), batch(poison=np.nan)):
                model(inputs).mean().backward()
                model.last.weight.data = model.last.weight.detach() - model.last.weight.grad

    die_of(run)
    assert values(saved().values()) == state(model)


def adapted():
    """A frozen base of 4 MiB, with running statistics, and a small layer to train."""
    paddle.seed(0)
    model = nn.Sequential(*wide(), nn.BatchNorm1D(1024), nn.Linear(1024, 2))
    model[0].weight.stop_gradient = True
    model[1].weight.stop_gradient = True
    return model


def test_a_frozen_base_is_left_out(die_of, capfd):
    model = adapted()
    die_of(lambda: stop_after_training(model))
    printed = capfd.readouterr().err
    assert "The frozen base weights (2 tensors, 4 MiB)" in printed
    assert set(model.state_dict()) - set(saved()) == {"0.weight", "1.weight"}
    fresh = adapted()
    resume(printed, model=fresh, optimizer=adam(fresh))
    assert state(fresh) == state(model)


def test_a_frozen_weight_that_the_run_has_changed_is_saved(die_of):
    model = adapted()

    def change_one_value():
        changed = model[1].weight.numpy()
        changed[700, 3] *= 0.5
        model[1].weight.data = paddle.to_tensor(changed)

    die_of(lambda: stop_after_training(model, between=change_one_value))
    assert set(model.state_dict()) - set(saved()) == {"0.weight"}


def test_a_weight_that_was_trained_before_it_was_frozen_is_saved(die_of):
    model = wide()
    train(model, adam(model), [batch()])
    model[1].weight.stop_gradient = True
    die_of(lambda: stop_after_training(model))
    assert set(saved()) == set(model.state_dict())


def test_a_toolkit_gets_its_frozen_base_and_the_code_for_what_its_option_misses(die_of, capfd):
    class Solver:
        """Has the attributes by which PaddleScience's is known."""

        constraint = train_epoch_func = best_metric = None
        model = adapted()

    viscosity = paddle.create_parameter([1], "float32")
    optimizer = paddle.optimizer.Adam(0.01, parameters=[*Solver.model.parameters(), viscosity])

    def run():
        with nanwatch.attach(Solver()):
            train(lambda x: Solver.model(x) * viscosity, optimizer, [batch(), batch(poison=np.nan)])

    die_of(run)
    option, further = capfd.readouterr().err.splitlines()[-2:]
    assert ("checkpoint_path=" in option, further.count("paddle.load(")) == (True, 1)
    assert set(saved()) == set(Solver.model.state_dict())
    assert values(saved("rescue.optimizer_weights.pdparams").values()) == values([viscosity])


def test_ranks_with_the_same_weights_write_one_rescue():
    script = write_script("""
        import numpy as np, paddle, nanwatch
        from tests.support import Net, adam, batch, train
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(Net())
        nanwatch.attach(model)
        train(model, adam(model), [batch(), batch(poison=np.nan)])
    """)
    launch(script)
    assert files() == ["rescue.pdopt", "rescue.pdparams"]
    assert len(list(Path().rglob("*.rescue.json"))) == 1


def test_weights_that_were_swapped_in_to_evaluate_are_not_called_the_state_of_a_step():
    script = write_script("""
        import numpy as np, paddle, nanwatch
        from tests.support import Net, adam, batch, train
        model, ema = Net(), Net()
        nanwatch.attach(model)
        train(model, adam(model), [batch()] * 2)
        model.set_state_dict(ema.state_dict())
        with paddle.no_grad():
            model(batch())
            model(batch(poison=np.nan))
    """)
    said = python(script).stderr
    assert ("as the program left it" in said, "The state at step" in said) == (True, False)


def test_weights_that_were_perturbed_for_a_second_backward_are_not_called_those_of_a_step(die_of, capfd):
    def second_pass_fails(model, optimizer):
        model(batch(3)).sum().backward()
        model.first.weight.set_value(model.first.weight.numpy() + 0.5)
        bad_batch(model, optimizer)

    die_of(watched(second_pass_fails))
    said = capfd.readouterr().err
    assert "as the program left it" in said
    assert "The state at step" not in said


def test_a_second_attach_does_not_lose_what_was_trained_under_the_first(die_of):
    def attach_again(model, optimizer):
        with nanwatch.attach(model):
            bad_batch(model, optimizer)

    die_of(watched(attach_again))
    assert rescued() == state(*trained(steps=4))


def test_the_optimizer_inside_a_lookahead_is_rescued(die_of):
    model = Net()
    inner = adam(model)

    def run():
        with nanwatch.attach(model):
            train(model, paddle.incubate.LookAhead(inner), [batch(0), batch(poison=np.nan)])

    die_of(run)
    (path,) = Path().rglob("rescue.2.pdopt")
    saved = paddle.load(str(path))
    assert all(np.array_equal(saved[key].numpy(), value.numpy()) for key, value in inner.state_dict().items())
    assert len(saved) > 4

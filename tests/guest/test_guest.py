"""nanwatch in awkward company: nothing leaks, hangs or stays patched."""

import contextlib
import copy
import faulthandler
import gc
import inspect
import os
import sys
import threading
import warnings
import weakref
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from nanwatch.capture.snapshot import Snapshot
from nanwatch.capture.tape import Tape
from nanwatch.core.objects import reachable
from nanwatch.diagnose import diagnosis
from nanwatch.guard import publish
from nanwatch.guard.history import History
from nanwatch.report import wording
from nanwatch.report.console import Screen
from nanwatch.scan.scanner import Scanner
from tests.support import Net, adam, batch, fault_of, is_finite, python, state, train, write_script


def paddle_as_it_stands():
    modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == "paddle"]
    classes = [
        paddle.Tensor,
        nn.Layer,
        paddle.optimizer.Adam,
        paddle.optimizer.Optimizer,
        paddle.amp.AmpScaler,
        paddle.autograd.PyLayer,
    ]
    owners = [*modules, *classes, paddle.base.core.eager]
    found = {
        (id(owner), name): value
        for owner in owners
        for name, value in list(vars(owner).items())
        if inspect.isroutine(value)
    }
    return found, sys.excepthook, faulthandler.is_enabled()


@pytest.fixture(autouse=True)
def nothing_stays_patched():
    before, *rest = paddle_as_it_stands()
    yield
    after, *rest_after = paddle_as_it_stands()
    assert [key for key, value in before.items() if after.get(key) is not value] == []
    assert rest_after == rest


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "net"}, TypeError, "must be a paddle.nn.Layer"),
        ({"model": nn.Linear}, TypeError, "the class itself"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"level": "ops"}, ValueError, "level must be"),
        ({"on_fault": "ignore"}, ValueError, "on_fault must be"),
        ({"out_dir": 3}, TypeError, "out_dir must be"),
        ({"max_skips": -1}, ValueError, "max_skips must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nanwatch.attach(**{"model": Net(), **arguments})


def test_a_second_attach():
    model = Net()
    first = nanwatch.attach(model, on_fault="warn")
    with nanwatch.attach(model) as watch:
        assert "detached" in repr(first)
        first.detach()
        with pytest.raises(RuntimeError, match="already attached"):
            nanwatch.attach(model.first)
        with pytest.raises(nanwatch.NonFiniteError):
            model(batch(poison=np.nan)).sum().backward()
    assert (len(first.faults), len(watch.faults)) == (0, 1)
    watch.detach()
    assert fault_of(model, lambda: model(batch(poison=np.nan)).sum().backward()).phase == "input"


def test_static_graph_mode():
    model = Net()
    paddle.enable_static()
    try:
        with pytest.raises(RuntimeError, match="static-graph mode"):
            nanwatch.attach(model)
    finally:
        paddle.disable_static()


def test_without_paddle_attach_says_what_to_install():
    run = python("-c", "import sys; sys.modules['paddle'] = None; import nanwatch; nanwatch.attach(None)")
    assert "pip install paddlepaddle" in run.stderr
    assert "paddlepaddle.org.cn" in run.stderr  # where the GPU wheels are


BREAKABLE = {
    "journal": (History, "end_row"),
    "lead-up": (History, "add_lead_up"),
    "scan": (Scanner, "read"),
    "tape": (Tape, "begin"),
    "copies": (Snapshot, "__init__"),
    "blame": (diagnosis, "blame"),
    "bundle": (publish, "write_bundle"),
    "console": (Screen, "fault"),
    "wording": (wording, "headline"),
}


@pytest.mark.parametrize("part", BREAKABLE)
def test_its_own_failure_ends_no_healthy_run_and_lets_no_harm_pass(part, monkeypatch, warned, caplog):
    monkeypatch.delenv("NANWATCH_DEBUG")
    monkeypatch.setattr(*BREAKABLE[part], lambda *args: 1 / 0)
    plain, model = Net(), Net()
    optimizer = adam(model)
    train(plain, adam(plain), [batch()] * 3)
    with nanwatch.attach(model):
        train(model, optimizer, [batch()] * 3)
        with pytest.raises(nanwatch.NonFiniteError):
            train(model, optimizer, [batch(poison=np.nan)])
    assert state(model) == state(plain)
    messages = warned()
    assert {"ZeroDivisionError" in message for message in messages} == {True}
    logged = [record for record in caplog.records if record.exc_info and record.name == "nanwatch"]
    assert [record.exc_info[0] for record in logged] == [ZeroDivisionError] * len(messages)


def test_its_own_failure_is_raised_when_debugging(monkeypatch):
    monkeypatch.setattr(History, "end_row", lambda *args: 1 / 0)
    model = Net()
    with pytest.raises(ZeroDivisionError), nanwatch.attach(model):
        train(model, adam(model), [batch()])


def test_warnings_as_errors_end_no_run(capfd):
    Path("file").touch()
    model = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("error", nanwatch.NanWatchWarning)
        with nanwatch.attach(model, out_dir="file/runs"):
            train(model, adam(model), [batch()])
    warning = capfd.readouterr().err
    assert "cannot write" in warning
    assert "rescue checkpoint" in warning
    assert "NANWATCH_DIR" in warning


def test_an_unwritable_out_dir_costs_one_warning(warned):
    Path("file").touch()
    fault = fault_of(Net(paddle.log), out_dir="file/runs")
    assert (fault.op, fault.path, len(warned())) == ("log", None, 1)


FULL_DISK = """
    import resource, signal, paddle, nanwatch
    from tests.support import *
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    model = Net()
    with nanwatch.attach(model, on_fault="skip") as watch:
        train(model, adam(model), [batch(), batch(poison=np.nan), batch()])
    print(watch.step, is_finite(model), list(Path().rglob("*.json")))
"""


def test_a_full_disk_costs_one_warning():
    run = python(write_script(FULL_DISK))
    assert (run.stdout, run.stderr.count("cannot write")) == ("3 True []\n", 1), run.stderr


def holds_nothing_of_nanwatch(model):
    """Paddle 2.6 cannot pickle a layer, so this follows what a pickle would."""
    reached = list(reachable([vars(layer) for layer in model.sublayers(include_self=True)], (nn.Layer, paddle.Tensor)))
    assert len(reached) > 10
    modules = [getattr(each, "__module__", None) or type(each).__module__ for each in reached]
    return not any(module.startswith("nanwatch") for module in modules)


def test_copies_are_unwatched_and_hold_nothing_of_nanwatch():
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = adam(model)
    with nanwatch.attach(model, optimizer) as watch:
        train(model, optimizer, [batch()])
        twin = copy.deepcopy(model)
        twin(batch(poison=np.nan)).sum().backward()
        assert holds_nothing_of_nanwatch(model)
    assert watch.faults == []


@pytest.mark.parametrize("stop_at", ["backward", "update"])
def test_an_optimizer_keeps_its_fast_attributes(stop_at):
    """From Python 3.11 an object has no dict until one is asked for, and is slower ever after."""

    def has_a_dict_after(watching):
        model = Net()
        optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
        with watching(model):
            train(model, optimizer, [batch()] * 3)
        return any(type(each) is dict and "_accumulators" in each for each in gc.get_referents(optimizer))

    if has_a_dict_after(contextlib.nullcontext):
        pytest.skip("this Python or Paddle makes the dict by itself")
    assert not has_a_dict_after(lambda model: nanwatch.attach(model, stop_at=stop_at))


def test_an_exception_inside_forward_passes_untouched():
    errors = [KeyError("mine")]

    def fail_once(x):
        if errors:
            raise errors.pop()
        return paddle.log(x)

    model = Net(fail_once)
    with nanwatch.attach(model):
        with pytest.raises(KeyError, match="mine"):
            model(batch())
        with pytest.raises(nanwatch.NonFiniteError, match="step 0"):
            model(batch()).sum().backward()


def test_ctrl_c_in_the_middle_of_a_diagnosis():
    calls = []

    def interrupted(x):
        calls.append(paddle.rand([1]))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return x

    model = Net(interrupted, norm=True)
    with nanwatch.attach(model):
        with pytest.raises(KeyboardInterrupt):
            model(batch(poison=np.nan)).sum().backward()
        assert is_finite(model)
        train(model, adam(model), [batch()])
    assert is_finite(model)


def test_a_model_dropped_without_detach():
    model = Net(norm=True)
    nanwatch.attach(model, adam(model))
    train(model, adam(model), [batch()])
    model(batch())
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), os.listdir()) == (None, [])


@pytest.mark.parametrize("mode", ["train", "train with statistics", "eval", "no_grad"])
def test_forward_calls_that_never_reach_backward_hold_few_batches(mode):
    model, batches, total = Net(norm="statistics" in mode), [], paddle.zeros([])
    if mode == "eval":
        model.eval()
    with nanwatch.attach(model), paddle.set_grad_enabled(mode != "no_grad"):
        for seed in range(300):
            inputs = batch(seed)
            batches.append(weakref.ref(inputs))
            total += model(inputs).detach().sum()
        assert sum(ref() is not None for ref in batches) <= 34


def test_a_thousand_cycles(warned):
    model = Net(norm=True)
    optimizer, inputs = adam(model), batch()

    def cycles(count):
        for _ in range(count):
            with nanwatch.attach(model, optimizer):
                train(model, optimizer, [inputs])
        assert warned() == []  # which also lets go of Paddle's own warnings
        gc.collect()
        return len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count()

    (objects, *handles), (objects_after, *handles_after) = cycles(5), cycles(1000)
    assert (handles_after, os.listdir()) == (handles, [])
    assert objects_after - objects < 500


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full(4, np.nan if index == 9 else index, "float32")


@pytest.mark.parametrize("workers", [0, 2])
def test_data_loader_workers(workers):
    model = Net()
    fault = fault_of(
        model, lambda: train(model, adam(model), paddle.io.DataLoader(Rows(), batch_size=4, num_workers=workers))
    )
    assert (fault.step, fault.output.samples) == (2, [1])


def test_an_optimizer_with_a_closure():
    def run(watched):
        model = Net()
        optimizer = paddle.optimizer.LBFGS(0.1, max_iter=3, parameters=model.parameters())

        def closure():
            optimizer.clear_grad()
            loss = model(batch()).square().mean()
            loss.backward()
            return loss

        watch = nanwatch.attach(model, optimizer) if watched else None
        optimizer.step(closure)
        if watch:
            watch.detach()
            assert watch.step == 3
        return state(model)

    assert run(True) == run(False)


COMPILED = """
    import sys, numpy as np, paddle, nanwatch
    from paddle import nn

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(paddle.log(x))

    def run(watched, whole):
        paddle.seed(0)
        model = nn.Sequential(Block(), nn.Linear(4, 1))
        paddle.jit.to_static(model if whole else model[0], full_graph=sys.argv[1] == "ast")
        optimizer, nodes = paddle.optimizer.SGD(0.1, parameters=model.parameters()), set()
        watch = nanwatch.attach(model, level=watched) if watched else None
        for _ in range(3):
            out = model(paddle.rand([3, 4]) + 1)
            nodes.add(out.grad_fn.name())
            out.mean().backward()
            optimizer.step()
        if watch:
            try:
                model(-paddle.ones([3, 4])).mean().backward()
            except nanwatch.NonFiniteError as stop:
                print(stop.fault.op, stop.fault.layer, stop.fault.line, "to_static" in stop.fault.notes[-1])
            watch.detach()
        return nodes, [parameter.numpy().tolist() for parameter in model.parameters()]

    for whole in (True, False):
        assert run("layer", whole) == run("op", whole) == run(None, whole)

    model = nn.Sequential(Block())
    with nanwatch.attach(model):
        expected = model(paddle.ones([3, 4]))
        paddle.jit.save(model, "exported", [paddle.static.InputSpec([None, 4])])
        model(paddle.ones([3, 4])).mean().backward()
    assert np.allclose(paddle.jit.load("exported")(paddle.ones([3, 4])).numpy(), expected.numpy())
"""


@pytest.mark.parametrize("mode", ["ast", "sot"])
def test_to_static_and_jit_save(mode):
    run = python(write_script(COMPILED), mode)
    assert (run.returncode, run.stdout) == (0, "log 0 11 True\n" * 4), run.stderr
    assert "NanWatchWarning" not in run.stderr


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell('''
import paddle, nanwatch
class Net(paddle.nn.Linear):
    def forward(self, x):
        return paddle.log(super().forward(x) - 100)
model = Net(2, 2)
watch = nanwatch.attach(model)''')
shell.run_cell("model(paddle.ones([1, 2])).sum().backward()")
shell.run_cell("watch.detach(); print('source:', watch.faults[0].source)")
"""


def test_a_notebook():
    pytest.importorskip("IPython")
    run = python("-c", NOTEBOOK, env={"IPYTHONDIR": "ipython"})
    assert "source: return paddle.log(super().forward(x) - 100)" in run.stdout
    assert run.stderr.count("Next:") == 1


def test_no_output_is_held_through_backward():
    model, outputs, alive = Net(), [], []
    next(model.children()).register_forward_post_hook(lambda layer, inputs, output: outputs.append(weakref.ref(output)))
    with nanwatch.attach(model):
        loss = model(batch()).sum()
        loss.register_hook(lambda gradient: alive.append(outputs[0]() is not None))
        loss.backward()
    assert alive == [False]


class TwoTowers(nn.Layer):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.offset = -1e9

    def forward(self, x):
        return paddle.log(F.dropout(x, self.rate) + F.dropout(x * 2, self.rate) + self.offset)


@pytest.mark.parametrize(
    ("rate", "advice"), [(0.5, "FLAGS_new_executor_sequential_run"), (0, "enable_to_static(False)")]
)
def test_a_compiled_fault_that_does_not_replay_is_not_sent_to_level_op(rate, advice):
    model = paddle.jit.to_static(TwoTowers(rate), full_graph=True)
    model(batch())
    model.offset = 1e9  # the compiled program keeps the old value
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model), paddle.no_grad():
        model(batch())
    assert (stop.value.fault.op, advice in stop.value.fault.advice) == (None, True)
    assert 'level="op"' not in stop.value.fault.reason


def edit_an_item(x):
    x[:, 0] = 0.5


def edit_a_view(x):
    x.reshape([-1]).scale_(0.5)


@pytest.mark.parametrize("edit", [edit_an_item, edit_a_view, lambda x: x.scale_(0.5)])
def test_a_replay_leaves_a_graph_usable_whose_input_was_edited_in_place(edit, warned):
    model = Net()
    with nanwatch.attach(model, on_fault="warn") as watch:
        x = batch(poison=np.nan)
        edit(x)
        version = x.inplace_version
        output = model(x)
        output.sum().backward(retain_graph=True)
        assert (watch.faults[0].phase, x.inplace_version) == ("input", version)
        output.mean().backward()
    warned()


class EditsItsBuffer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", paddle.ones([4]))

    def forward(self, x):
        self.gain.scale_(0.9)
        return paddle.log(x * self.gain)


def test_a_replay_leaves_a_graph_usable_whose_forward_edits_a_buffer(warned):
    model = nn.Sequential(nn.Linear(4, 4), EditsItsBuffer())
    with nanwatch.attach(model, on_fault="warn") as watch:
        output = model(batch())
        output.sum().backward(retain_graph=True)
        output.mean().backward()
    assert watch.faults[0].op == "log"
    assert model[1].gain.numpy().tolist() == [np.float32(0.9)] * 4
    warned()

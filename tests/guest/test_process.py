"""The process belongs to the program: its signal handlers, faulthandler, recursion limit and objects."""

import collections
import contextlib
import faulthandler
import functools
import itertools
import os
import queue
import signal
import sys
import threading
import types

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from tests.support import Apply, Net, adam, batch, command, fault_of, python, state, train, write_script


class Preempted(Exception):
    pass


@pytest.fixture
def handle():
    """Returns the function that sets a signal's handler for the length of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda number, handler: stack.callback(signal.signal, number, signal.signal(number, handler))


def preempt(number, frame):
    del number, frame
    raise Preempted


def preempt_once(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Preempter:
    def __call__(self, reason, number, frame):
        raise Preempted(reason)


class SignallingWriter:
    def add_scalar(self, tag, value, step):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("handler", [preempt, preempt_once, functools.partial(Preempter(), "the queue")])
def test_a_handlers_exception_is_never_taken_for_a_failure_of_nanwatch(handler, handle, monkeypatch):
    monkeypatch.delenv("NANWATCH_DEBUG")
    handle(signal.SIGUSR1, handler)
    model = Net()
    with pytest.raises((Preempted, TimeoutError)), nanwatch.attach(model, writer=SignallingWriter()):
        train(model, adam(model), [batch()])


INTERRUPTED = """
    import gc, random, signal, sys, paddle, nanwatch
    from tests.support import Net, batch, train

    class Preempted(Exception):
        pass

    def preempt(*_):
        fired.append(1)
        raise Preempted

    delays, fired, caught, dropped_by_python = random.Random(0), [], [], []
    sys.unraisablehook = dropped_by_python.append
    signal.signal(signal.SIGPROF, preempt)
    model, inputs = Net(norm=True), batch()
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    train(model, optimizer, [inputs])  # Paddle imports modules in its first update
    gc.freeze()
    with nanwatch.attach(model, level=sys.argv[1], rescue=False):
        for count in range(300):
            try:
                signal.setitimer(signal.ITIMER_PROF, delays.uniform(0.0005, 0.003))
                while len(fired) == count:
                    train(model, optimizer, [inputs])
            except Preempted:
                caught.append(1)
            gc.collect()  # Paddle's own `no_grad` may have been cut short, and then ends only here
            paddle.set_grad_enabled(True)
        model.middle.function = paddle.log
        try:
            train(model, optimizer, [inputs])
        except nanwatch.NonFiniteError as stop:
            print(len(caught) + len(dropped_by_python), stop.fault.op)
"""


@pytest.mark.parametrize("level", ["layer", "op"])
def test_signals_at_any_moment_reach_the_loop_and_leave_the_watch_whole(level):
    """In a process of its own, since Paddle's own code is cut short too."""
    run = python(write_script(INTERRUPTED), level, env={"NANWATCH_DEBUG": "0"})
    assert run.stdout == "300 log\n", run.stderr
    assert "internal error" not in run.stderr


def test_a_handler_that_comes_during_a_diagnosis_saves_the_state_from_before_the_step(handle, warned):
    passes = itertools.count(1)

    def signal_in_the_replay(x):
        if next(passes) == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return x

    def save_and_leave(*_):
        paddle.save(model.state_dict(), "preempted.pdparams")
        raise SystemExit

    handle(signal.SIGUSR1, save_and_leave)
    model = Net(signal_in_the_replay, norm=True)
    optimizer = adam(model)
    with pytest.raises(SystemExit), nanwatch.attach(model, on_fault="skip"):
        train(model, optimizer, [batch()])
        before = state(model)
        train(model, optimizer, [batch(poison=np.nan)])
    assert [each.numpy().tobytes() for each in paddle.load("preempted.pdparams").values()] == before
    assert signal.getsignal(signal.SIGUSR1) is save_and_leave
    warned()


@pytest.fixture
def without_faulthandler():
    was_enabled = faulthandler.is_enabled()
    faulthandler.disable()
    yield
    faulthandler.disable()
    if was_enabled:
        faulthandler.enable(sys.__stderr__)


@pytest.mark.parametrize("enables", [False, True])
def test_faulthandler_is_on_only_if_the_program_turned_it_on(enables, without_faulthandler):
    with nanwatch.attach(Net()):
        assert not faulthandler.is_enabled()
        if enables:
            faulthandler.enable(sys.__stderr__)
        assert faulthandler.is_enabled() == enables
    assert faulthandler.is_enabled() == enables


REGISTERING = """
    import faulthandler, signal, sys, paddle, nanwatch

    signal.signal(signal.SIGTERM, lambda *_: None)
    model, log = paddle.nn.Linear(1, 1), open("stacks.log", "w")
    if sys.argv[1] == "before":
        faulthandler.register(signal.SIGTERM, log, chain=True)
    with nanwatch.attach(model):
        if sys.argv[1] == "during":
            faulthandler.register(signal.SIGTERM, log, chain=True)
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    print(open("stacks.log").read().count("most recent call first"))
"""


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_programs_own_registration_with_faulthandler_stays(when):
    run = python(write_script(REGISTERING), when)
    assert run.stdout == "2\n", run.stderr


class Tree(nn.Linear):
    def forward(self, x, depth):
        if depth:
            return self(x, depth - 1)
        self.limits.append(sys.getrecursionlimit())
        return self.leaf(super().forward(x))


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_deep_recursion_runs_and_replays_under_the_programs_own_limit(is_watched):
    tree, head = Tree(4, 4), nn.Linear(4, 4)
    tree.limits, tree.leaf = collections.deque(), Apply(paddle.log)
    depth = (sys.getrecursionlimit() - 300) // 3
    fault = fault_of(tree if is_watched else head, lambda: head(tree(batch(), depth)).sum().backward())
    assert (fault.op, fault.layer) == ("log", "leaf" if is_watched else None)
    assert set(tree.limits) == {sys.getrecursionlimit()}


def test_a_skip_keeps_earlier_gradients_while_another_thread_runs_backward(warned):
    model, other = Net(), Net()

    def run_other(gradient):
        thread = threading.Thread(target=lambda: other(batch()).sum().backward())
        thread.start()
        thread.join()

    with nanwatch.attach(model, on_fault="skip"), nanwatch.attach(other):
        model(batch()).sum().backward()
        earlier = model.last.weight.grad.numpy().copy()
        output = model(batch(poison=np.nan))
        output.register_hook(run_other)
        output.sum().backward()
    assert np.array_equal(model.last.weight.grad.numpy(), earlier)
    warned()


@pytest.mark.parametrize("free", ["_clear_dataptr", "_clear_data"])
def test_an_input_that_was_freed_after_forward_is_not_replayed(free):
    model = Net(norm=True)
    model.first.weight.stop_gradient = True  # so that backward does not need the input

    def run():
        inputs = batch(poison=np.nan)
        output = model(inputs)
        getattr(inputs, free)()
        output.sum().backward()

    fault = fault_of(model, run)
    assert (fault.op, fault.layer, "was freed" in fault.reason) == (None, "first", True)


class ReadOnly(collections.OrderedDict):
    """As the configurations and the outputs of model libraries are."""

    def refuse(self, *args, **kwargs):
        raise RuntimeError("it is read-only")

    update = pop = clear = __delitem__ = refuse


class Slotted:
    __slots__ = ("calls",)


class Counter:
    calls = 0

    def __call__(self):
        self.calls += 1


def count_in_slots(slotted):
    slotted.calls = getattr(slotted, "calls", 0) + 1


# What a layer holds, what its `forward` does to that, and how to read the count of its calls back.
HELD = {
    "a read-only mapping": (lambda: ReadOnly(calls=[]), lambda it: it["calls"].append(1), lambda it: len(it["calls"])),
    "a namespace": (lambda: types.SimpleNamespace(calls=[]), lambda it: it.calls.append(1), lambda it: len(it.calls)),
    "an object with slots": (Slotted, count_in_slots, lambda it: it.calls),
    "a callable object": (Counter, Counter.__call__, lambda it: it.calls),
    "a bytearray": (bytearray, lambda it: it.append(1), len),
    "a large array": (lambda: np.zeros(8 << 20, "float32"), lambda it: it[:1].__iadd__(1), lambda it: it[0]),
}


@pytest.mark.parametrize("copies_arrays", [True, False])
@pytest.mark.parametrize("held", HELD)
def test_a_replay_leaves_what_a_layer_holds_as_the_real_step_left_it(held, copies_arrays, monkeypatch):
    make, change, count = HELD[held]
    if not copies_arrays:
        monkeypatch.setattr("nanwatch.replay.sandbox._ARRAY_BYTES", 0)

    class Holding(nn.Linear):
        def forward(self, x):
            change(self.held)
            return paddle.log(super().forward(x))

    model = Holding(4, 4)
    model.held = make()
    fault = fault_of(model)
    assert count(model.held) == 1
    assert not any("again" in note for note in fault.notes)
    change(model.held)
    assert count(model.held) == 2


def test_a_bad_step_whose_check_is_cut_short_is_undone_with_the_next_one(monkeypatch, warned):
    def preempted(*_, **__):
        raise KeyboardInterrupt

    model = Net(norm=True)
    optimizer = adam(model)
    before = state(model)
    with nanwatch.attach(model, on_fault="skip"):
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr("nanwatch.guard.checks.backward.BackwardCheck.seal", preempted)
            train(model, optimizer, [batch(poison=np.nan)])
        optimizer.clear_grad()
        train(model, optimizer, [batch(poison=np.nan)])
    assert (state(model), len(warned())) == (before, 1)


class Settings(dict):
    """Makes each key that it is asked for as an attribute."""

    def __getattr__(self, name):
        return self.setdefault(name, Settings())


def test_a_diagnosis_asks_no_attribute_of_the_programs_objects():
    class Configured(nn.Linear):
        def forward(self, x):
            return paddle.log(super().forward(x)) * self.settings.gain

    model = Configured(4, 4)
    model.settings = Settings(gain=2.0)
    assert fault_of(model).op == "log"
    assert model.settings == {"gain": 2.0}


def test_a_watch_that_ends_inside_a_failing_call_leaves_the_next_one_working():
    def end_and_fail(x):
        first.detach()
        raise KeyError

    model = Net()
    first = nanwatch.attach(model)
    with pytest.raises(KeyError):
        Apply(end_and_fail)(batch())
    assert fault_of(model, lambda: model(batch(poison=np.nan)).sum().backward()).verdict == "data"


SEEN = []


def test_the_report_names_what_a_replay_cannot_put_back():
    features, untouched = [], [1]

    class Leaky(nn.Linear):
        calls = 0

        def forward(self, x):
            Leaky.calls += 1
            self.waiting.put(1)
            SEEN.append(next(self.numbers) * untouched[0])
            return paddle.log(super().forward(x))

    model = Leaky(4, 4)
    model.waiting = queue.Queue()
    model.numbers, model.unused = itertools.count(), itertools.count()
    model.register_forward_post_hook(lambda layer, inputs, output: features.append(output.numpy()))
    (note,) = [note for note in fault_of(model).notes if "ran forward again" in note]
    assert set(note.fields["names"]) == {"features", "Leaky.calls", "SEEN", "numbers", "waiting"}


IN_THREADS = """
    import queue, sys, threading, paddle, nanwatch
    from tests.support import Net, adam, batch, train

    def batches():
        yield from [batch()] * 3
        raise KeyError("label")

    def prefetch():
        for each in batches():
            ready.put(each)

    model, ready = Net(), queue.Queue()
    nanwatch.attach(model)
    work = prefetch if sys.argv[1] == "prefetching" else lambda: train(model, adam(model), batches())
    thread = threading.Thread(target=work, name=sys.argv[1])
    thread.start()
    thread.join()
    if sys.argv[1] == "prefetching":
        train(model, adam(model), iter(ready.get_nowait, None))
"""


@pytest.mark.parametrize("thread", ["prefetching", "training"])
def test_the_post_mortem_names_an_exception_in_any_thread(thread):
    python(write_script(IN_THREADS), thread)
    assert f"The thread {thread} had raised KeyError: 'label'" in command("report").stdout

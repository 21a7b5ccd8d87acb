"""Threads that train their own models side by side, as the trials of a search for hyperparameters do."""

import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.core.threads import copy_of_shared
from nanwatch.framework import fused_shards, tensors
from nanwatch.framework.names import fresh_names
from nanwatch.framework.observers import unobserved
from nanwatch.guard import scan_groups
from tests.support import Net, adam, batch, fault_of, is_finite, session_in_use, train


class Identity(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient * 1


def unseen_op(x):
    """As an op of a C++ extension, it leaves a gap in the tape."""
    with unobserved():
        return x * 2


ROUTES = {"plain": paddle.tanh, "PyLayer": lambda x: Identity.apply(x), "unseen op": unseen_op}


@pytest.fixture
def worker():
    """Runs a function in a second thread, which stays alive until the test ends."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def gradients_read(monkeypatch):
    """The ids of the tensors whose gradients nanwatch has asked for."""
    read = set()
    one, many, group = tensors.gradient_of, tensors.gradients_of, scan_groups.gradients

    def gradient_of(tensor):
        read.add(id(tensor))
        return one(tensor)

    def gradients_of(found):
        read.update(map(id, found))
        return many(found)

    def scanned(inventory, slots, weights):
        read.update(map(id, weights))
        return group(inventory, slots, weights)

    monkeypatch.setattr(scan_groups, "gradients", scanned)
    monkeypatch.setattr(tensors, "gradient_of", gradient_of)
    monkeypatch.setattr(tensors, "gradients_of", gradients_of)
    return read


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("poison", [None, np.nan])
def test_a_step_never_reads_the_gradients_of_another_threads_model(worker, gradients_read, warned, route, poison):
    """Paddle writes them without Python's lock, so a read can crash the process."""
    model, other = Net(), Net()
    with nanwatch.attach(model, on_fault="skip") as watch, nanwatch.attach(other, on_fault="skip"):
        other_optimizer = adam(other)
        worker(train, other, other_optimizer, [batch()])
        gradients_read.clear()
        ROUTES[route](model(batch(poison=poison))).sum().backward()
        paddle.save({name: value.numpy() for name, value in model.state_dict().items()}, "copies.pdparams")
        assert id(model.last.weight) in gradients_read
        assert gradients_read.isdisjoint(map(id, other.parameters()))
    assert len(watch.faults) == len(warned()) == (poison is not None)


@pytest.mark.parametrize("route", ROUTES)
def test_a_fault_is_raised_only_in_the_thread_that_trains_the_model(worker, route):
    model, other = Net(), Net()
    with nanwatch.attach(model), nanwatch.attach(other):
        worker(train, other, adam(other), [batch()])
        worker(other.last.bias.set_value, np.full(2, np.nan, "float32"))
        ROUTES[route](model(batch())).sum().backward()
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            worker(train, other, adam(other), [batch()])
        assert stop.value.fault.subject == "last.bias"
        other.last.bias.set_value(np.zeros(2, "float32"))


def test_the_gradients_of_a_stop_stay_while_another_model_trains(worker):
    model, other = Net(), Net()
    optimizer = adam(other)
    with nanwatch.attach(model), nanwatch.attach(other):
        with pytest.raises(nanwatch.NonFiniteError):
            worker(train, other, optimizer, [batch(poison=np.nan)])
        train(model, adam(model), [batch()])
        assert np.isnan(other.first.weight.grad.numpy()).any()
        worker(train, other, optimizer, [batch()])
    assert is_finite(other)


def test_a_loss_from_a_thread_that_lives_on_is_checked(worker):
    model = Net()

    def run():
        loss = worker(lambda: paddle.log(-model(batch()).exp()).mean())
        loss.backward()

    assert fault_of(model, run).harm == "the loss"


def test_a_checkpoint_counts_only_for_the_model_whose_weights_it_holds():
    student, teacher = Net(), Net()
    with nanwatch.attach(student), nanwatch.attach(teacher):
        train(student, adam(student), [batch()])
        paddle.save(student.state_dict(), "student.pdparams")
        paddle.save(teacher.state_dict(), "teacher.pdparams")
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            train(student, adam(student), [batch(poison=np.nan)])
    assert Path(stop.value.fault.last_checkpoint).name == "student.pdparams"


def test_a_detach_never_hides_another_model():
    model, other = Net(), Net()
    found = []

    def look(frame, event, argument):
        found.append(registry.find(model.last) is not None and registry.slot_of(model.last.weight) is not None)

    with nanwatch.attach(model):
        watch = nanwatch.attach(other)
        registry = session_in_use().registry
        sys.setprofile(look)  # it looks at every call, where another thread could
        try:
            watch.detach()
        finally:
            sys.setprofile(None)
    assert set(found) == {True}


def test_a_replay_does_not_name_the_layers_of_another_thread(worker):
    with fresh_names():
        own = nn.Linear(2, 2)
        others = worker(nn.Linear, 2, 2)
    assert own.weight.name.startswith("nanwatch_")
    assert others.weight.name.startswith("linear_")


def test_replays_that_overlap_leave_the_names_as_they_were(worker):
    first, second = fresh_names(), fresh_names()
    first.__enter__()
    worker(second.__enter__)
    first.__exit__(None, None, None)
    assert worker(nn.Linear, 2, 2).weight.name.startswith("nanwatch_")
    worker(second.__exit__, None, None, None)
    assert nn.Linear(2, 2).weight.name.startswith("linear_")
    assert worker(nn.Linear, 2, 2).weight.name.startswith("linear_")


def test_a_step_goes_on_while_another_thread_imports_a_part_of_paddle(monkeypatch):
    monkeypatch.setitem(sys.modules, fused_shards._MODULE, types.ModuleType("half imported"))
    model = Net()
    with nanwatch.attach(model) as watch:
        model(batch()).sum().backward()
    assert watch.step == 1


def test_a_shared_dictionary_may_grow_while_it_is_copied():
    class Key:
        def __hash__(self):
            while late:
                shared[late.pop()] = "late"
            return id(self)

    keys, late = [Key(), Key()], []
    shared = weakref.WeakKeyDictionary(dict.fromkeys(keys, "early"))
    newcomer = Key()
    late.append(newcomer)
    assert list(copy_of_shared(shared).values()) == ["early", "early"]
    assert len(shared) == 3


def test_a_thread_that_holds_its_model_does_not_keep_the_watch_alive():
    class Trial(threading.Thread):
        def run(self):
            self.model = Net()
            nanwatch.attach(self.model)
            train(self.model, adam(self.model), [batch()])

    trial = Trial()
    trial.start()
    trial.join()
    model = weakref.ref(trial.model)
    del trial
    gc.collect()
    assert model() is None


def test_threads_keep_their_steps_apart():
    models = [Net(), Net(paddle.log), Net()]
    watches = [nanwatch.attach(model) for model in models]
    with ThreadPoolExecutor(len(models)) as pool:
        runs = [pool.submit(train, model, adam(model), [batch()] * 50) for model in models]
    for watch in watches:
        watch.detach()
    runs[0].result()
    runs[2].result()
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        runs[1].result()
    assert stop.value.fault.op == "log"

"""`stop_at="update"`, against an unwatched twin that never sees the bad batch.

On the CPU a scan is done at once, so a step is always judged ahead of its update. The fixture `device` also plays a
busy GPU, whose scans are never done when they are asked about: the update is then issued first, and taken back.
"""

import contextlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.capture.record import Scans
from nanwatch.framework.tensors import place_key
from nanwatch.guard.late_stop import LateStops
from nanwatch.guard.model import WatchedModel
from nanwatch.scan import choose, layout
from tests.support import Net, adam, batch, enabled_scaler, is_finite, needs_all_kernels, state

on_gpu = paddle.get_device().startswith("gpu")


@pytest.fixture(params=["idle", "busy"])
def device(request, monkeypatch):
    """Returns the list of the updates that were issued before their step was judged; None for an idle device."""
    if request.param == "idle":
        return None
    if on_gpu:
        paddle.empty([1 << 24])  # a backup is made only below the peak
        layout._layouts.clear()  # they remember where an earlier test found no room
    issued, run = [], LateStops.update_then_check
    monkeypatch.setattr(Scans, "is_ready", lambda scans: False)
    monkeypatch.setattr(LateStops, "update_then_check", lambda *args: (issued.append(args[1].step), run(*args))[1])
    return issued


def momentum(parameters, **more):
    return paddle.optimizer.Momentum(0.01, parameters=parameters, weight_decay=0.1, **more)


def adamw(parameters, **more):
    return paddle.optimizer.AdamW(0.01, parameters=parameters, **more)


class Halving(paddle.optimizer.SGD):
    """Nobody can know what a subclass's update writes to."""

    def step(self):
        super().step()
        self._parameter_list[0].set_value(self._parameter_list[0] / 2)


class Job:
    """Trains on lists of micro-batches, one list for each update."""

    def __init__(self, make, scaler=None):
        self.model, self.scaler = Net(norm=True), scaler
        self.optimizers = make(self.model.parameters())

    def backward(self, inputs):
        loss = self.model(inputs).square().mean()
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
        if self.scaler:
            self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.clear_grad()

    def train(self, *updates):
        for batches in updates:
            for inputs in batches:
                self.backward(inputs)
            self.update()

    def state(self):
        return [state(self.model, optimizer) for optimizer in self.optimizers]


OPTIMIZERS = {
    "SGD": lambda weights: [paddle.optimizer.SGD(0.01, parameters=weights)],
    "Momentum": lambda weights: [momentum(weights)],
    "AdamW": lambda weights: [adamw(weights)],
    "Adamax": lambda weights: [paddle.optimizer.Adamax(0.01, parameters=weights)],
    "clipping": lambda weights: [adamw(weights, grad_clip=nn.ClipGradByGlobalNorm(0.1))],
    "groups": lambda weights: [adamw([{"params": weights[:2], "weight_decay": 0.5}, {"params": weights[2:]}])],
    "several": lambda weights: [momentum(weights[:2]), adamw(weights[2:])],
}
HEALTHY = [[batch(seed)] for seed in range(3)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stop_comes_from_the_update_and_leaves_the_state_of_the_twin(name, device):
    job, twin = Job(OPTIMIZERS[name]), Job(OPTIMIZERS[name])
    twin.train(*HEALTHY)
    with nanwatch.attach(job.model, stop_at="update"):
        job.train(*HEALTHY)
        job.backward(batch(poison=np.inf))
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            job.update()
    assert "as they were" in stop.value.fault.state
    assert (stop.value.fault.step, stop.value.fault.phase) == (3, "input")
    assert job.state() == twin.state()
    assert device is None or 3 in device


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("micro_batches", ["B", "Bg", "gB", "gBg"])
def test_a_skip_leaves_the_run_of_the_twin(name, micro_batches, device, warned):
    job, twin = Job(OPTIMIZERS[name]), Job(OPTIMIZERS[name])
    good = [batch(9)] * micro_batches.count("g")
    twin.train(*HEALTHY, *[good] * bool(good), *HEALTHY)
    with nanwatch.attach(job.model, on_fault="skip", stop_at="update") as watch:
        job.train(*HEALTHY, [batch(9, np.nan if each == "B" else None) for each in micro_batches], *HEALTHY)
    assert [fault.action for fault in watch.faults] == ["skip"]
    assert job.state() == twin.state()
    warned()


def test_the_op_is_found_with_the_weights_that_the_step_met(device):
    job = Job(OPTIMIZERS["AdamW"])
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(job.model, stop_at="update"):
        job.train(*HEALTHY)
        job.model.middle.function = lambda h: paddle.sqrt(h - h.detach())
        job.train([batch()])
    assert (stop.value.fault.op, stop.value.fault.phase, stop.value.fault.step) == ("sqrt", "backward", 3)
    assert is_finite(job.model)


def test_under_warn_the_update_stands(device, warned):
    job, twin = Job(OPTIMIZERS["AdamW"]), Job(OPTIMIZERS["AdamW"])
    twin.train(*HEALTHY, [batch(poison=np.nan)])
    with nanwatch.attach(job.model, on_fault="warn", stop_at="update") as watch:
        job.train(*HEALTHY, [batch(poison=np.nan)])
    assert [fault.step for fault in watch.faults] == [3]
    assert job.state() == twin.state()
    warned()


def test_a_callable_policy_sees_intact_weights(device):
    job, seen = Job(OPTIMIZERS["Momentum"]), []

    def policy(fault):
        seen.append(all(np.isfinite(each.numpy()).all() for each in job.model.last.parameters()))
        return "raise"

    with pytest.raises(nanwatch.NonFiniteError), nanwatch.attach(job.model, on_fault=policy, stop_at="update"):
        job.train(*HEALTHY, [batch(poison=np.nan)])
    assert seen == [True]


@pytest.mark.parametrize("make", [lambda weights: [Halving(0.01, parameters=weights)], OPTIMIZERS["AdamW"]])
def test_an_update_that_could_not_be_taken_back_waits(make, device):
    """The second is the optimizer's first, which creates its state."""
    job, twin = Job(make), Job(make)
    with pytest.raises(nanwatch.NonFiniteError), nanwatch.attach(job.model, stop_at="update"):
        job.train([batch(poison=np.nan)])
    assert job.state() == twin.state()
    assert not device


def test_with_a_scaler(device, warned):
    job, twin = (Job(OPTIMIZERS["AdamW"], paddle.amp.GradScaler(init_loss_scaling=64)) for _ in range(2))
    twin.train(*HEALTHY, *HEALTHY)
    with nanwatch.attach(job.model, on_fault="skip", stop_at="update") as watch:
        job.train(*HEALTHY, [batch(poison=np.nan)], *HEALTHY)
    assert len(watch.faults) == 1
    assert job.state() == twin.state()
    warned()


@pytest.mark.skipif(on_gpu, reason="needs the CPU's bfloat16 kernel")
def test_half_weights_and_their_master_copies_are_put_back(device):
    """The CPU's kernels leave master weights alone, so a hook on the update stands in for a GPU's write to them."""

    def run(context, steps):
        paddle.seed(0)
        model = nn.Linear(4, 2, bias_attr=False)
        model.to(dtype="bfloat16")
        optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters(), multi_precision=True)
        masters = optimizer._master_weights.values()
        optimizer._finish_update = lambda *_: [each.set_value(model.weight.astype("float32")) for each in masters]
        with context(model), contextlib.suppress(nanwatch.NonFiniteError):
            for seed in range(steps):
                (model.weight * 1).backward(batch(seed, np.nan if seed == 3 else None)[2:, :2].astype("bfloat16"))
                optimizer.step()
                optimizer.clear_grad(False)
        return [*state(model), *(each.numpy().tobytes() for each in masters)]

    assert run(lambda model: nanwatch.attach(model, stop_at="update"), 4) == run(contextlib.nullcontext, 3)
    assert device is None or 3 in device


def by_hand(job):
    for weight in job.model.last.parameters():
        weight.set_value(weight - 0.1 * weight.grad)


@pytest.mark.parametrize(
    "next_event",
    [
        lambda job, watch: job.model(batch()),
        lambda job, watch: paddle.save(job.model.state_dict(), "weights.pdparams"),
        lambda job, watch: by_hand(job),
        lambda job, watch: watch.detach(),
    ],
)
def test_with_no_optimizer_step_the_fault_is_raised_at_the_next_event(next_event, device):
    job = Job(OPTIMIZERS["SGD"])
    before = job.state()
    with nanwatch.attach(job.model, stop_at="update") as watch:
        job.backward(batch(poison=np.nan))
        with pytest.raises(nanwatch.NonFiniteError):
            next_event(job, watch)
    assert job.state() == before


def test_gradients_edited_after_backward_are_checked_again(device):
    job = Job(OPTIMIZERS["Momentum"])
    with pytest.raises(nanwatch.NonFiniteError), nanwatch.attach(job.model, stop_at="update"):
        job.train(*HEALTHY)
        job.backward(batch())
        with paddle.no_grad():
            job.model.last.weight.grad.scale_(float("inf"))
        job.update()
    assert is_finite(job.model)


@pytest.mark.parametrize("rows", [6, 60_000])
def test_the_graph_is_not_kept_until_the_update(rows, device):
    """To free it there would leave the card idle."""
    job = Job(OPTIMIZERS["SGD"])
    with nanwatch.attach(job.model, stop_at="update"):
        root = job.model(paddle.full([rows, 4], np.nan))
        alive = weakref.ref(root)
        root.backward()
        del root
        assert alive() is None
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            job.update()
    assert stop.value.fault.phase == "input"


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Makes the watch take its model for one on a GPU."""
    create = WatchedModel.__init__

    def create_on_gpu(self, layer, watch, attachment, environment):
        create(self, layer, watch, attachment, {**environment, "device": "gpu:0"})

    monkeypatch.setattr(WatchedModel, "__init__", create_on_gpu)


@pytest.mark.skipif(on_gpu, reason="the model must be on another device")
def test_the_default_stop_comes_from_backward_on_the_cpu():
    job = Job(OPTIMIZERS["SGD"])
    with nanwatch.attach(job.model), pytest.raises(nanwatch.NonFiniteError):
        job.backward(batch(poison=np.nan))


def test_the_default_stop_comes_from_the_update_on_a_gpu(as_on_a_gpu, device):
    job = Job(OPTIMIZERS["AdamW"])
    with nanwatch.attach(job.model):
        job.train(*HEALTHY)
        before = job.state()
        job.backward(batch(poison=np.nan))
        with pytest.raises(nanwatch.NonFiniteError):
            job.update()
    assert job.state() == before


def test_the_default_stop_on_a_gpu_comes_before_the_programs_own_test_for_nan(as_on_a_gpu, device):
    model = Net()
    with nanwatch.attach(model):
        loss = model(batch(poison=np.nan)).sum()
        loss.backward()
        with pytest.raises(nanwatch.NonFiniteError):
            loss.item()


@needs_all_kernels
def test_with_a_scaler_all_scans_are_queued_before_the_first_wait(monkeypatch):
    """The scaler waits for the card before the update. Work that is queued after that would be waited for again."""
    job = Job(OPTIMIZERS["AdamW"], enabled_scaler(8.0))
    monkeypatch.setattr(Scans, "is_ready", lambda scans: False)
    assert phases_of_an_update(job) == ["queue", "wait", "queue"]


@pytest.mark.skipif(on_gpu, reason="an op that falls back to the CPU would wait")
def test_an_update_ahead_of_its_check_queues_all_of_its_scans_before_the_wait(monkeypatch):
    monkeypatch.setattr(Scans, "is_ready", lambda scans: False)
    assert phases_of_an_update(Job(OPTIMIZERS["AdamW"])) == ["queue", "wait"]


def phases_of_an_update(job):
    """List the runs of "queue" and of "wait" in a healthy update."""
    events = []

    def noting(event, cls, name):
        function = getattr(cls, name)

        def note_and_call(*args):
            events.append(event)
            return function(*args)

        return mock.patch.object(cls, name, note_and_call)

    with nanwatch.attach(job.model, stop_at="update"):
        job.train(*HEALTHY)
        job.backward(batch())
        with noting("queue", Scans, "_queue"), noting("wait", Scans, "read"), noting("wait", paddle.Tensor, "numpy"):
            job.update()
    return [event for event, _ in itertools.groupby(events)]


@pytest.mark.parametrize("with_good_batch", [False, True])
def test_the_scans_of_an_update_that_was_taken_back_are_given_up(with_good_batch, device, warned):
    """They have seen NaN weights. They must neither be reported, nor keep their scanner."""
    job = Job(OPTIMIZERS["Momentum"])
    bad_update = [batch(poison=np.nan)]
    if with_good_batch:
        bad_update.insert(0, batch())
    scanners = []
    for _ in range(3):
        with nanwatch.attach(job.model, on_fault="skip", stop_at="update") as watch:
            job.train(*HEALTHY, bad_update, *HEALTHY)
        assert [fault.phase for fault in watch.faults] == ["input"]
        scanners.append(set(choose._idle_scanners[place_key(batch())]))
    assert scanners[1] == scanners[2]
    warned()


def test_a_wrong_value_is_refused():
    with pytest.raises(ValueError, match="stop_at must be 'auto', 'backward' or 'update'"):
        nanwatch.attach(Net(), stop_at="step")


def test_an_update_that_is_interrupted_is_taken_back_too(device):
    job, twin = Job(OPTIMIZERS["Momentum"]), Job(OPTIMIZERS["Momentum"])
    twin.train(*HEALTHY)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises((KeyboardInterrupt, nanwatch.NonFiniteError)), nanwatch.attach(job.model, stop_at="update"):
        job.train(*HEALTHY)
        job.optimizers[0]._finish_update = interrupt
        job.train([batch(poison=np.nan)])
    assert state(job.model.last, job.optimizers[0]) == state(twin.model.last, twin.optimizers[0])


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_the_check_that_an_ended_thread_has_left_is_run_although_another_thread_has_trained_since():
    model = Net()
    optimizer = adam(model)
    with nanwatch.attach(model, stop_at="update"):
        model.last(batch())
        in_a_thread(lambda: model(batch(poison=np.nan)).sum().backward())
        nn.Linear(4, 1)(batch()).sum().backward()
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            optimizer.step()
    assert stop.value.fault.verdict == "data"


def test_a_late_check_does_not_vouch_for_a_later_call_in_another_thread():
    model = Net(norm=True)
    before = state(model)
    with nanwatch.attach(model, stop_at="update"):
        model.last(batch())
        nn.Linear(4, 1)(batch()).sum().backward()  # this has the call above checked, but late
        loss = in_a_thread(lambda: model(batch(poison=np.nan)).sum())
        with pytest.raises(nanwatch.NonFiniteError):
            loss.backward()
        assert state(model) == before

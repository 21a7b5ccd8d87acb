"""`on_fault="rollback"`. These tests run on a GPU too."""

import copy
import json
import os

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.capture.record import Scans
from nanwatch.cli import main
from tests.recovery.jobs import LAST_SNAPSHOT, SLIP, Job, momentum, network, regression, slipping
from tests.support import batch, enabled_scaler, is_finite, needs_all_kernels, state, tensor


@pytest.fixture(autouse=True)
def any_warnings(warned):
    yield
    warned()


def adam(rate, parameters):
    return [paddle.optimizer.Adam(rate, parameters=parameters)]


def adagrad(rate, parameters):
    return [paddle.optimizer.Adagrad(rate, parameters=parameters, initial_accumulator_value=0.1)]


def in_two_parts(rate, parameters):
    return [*momentum(rate, parameters[:2]), *momentum(rate, parameters[2:])]


def in_groups(rate, parameters):
    return momentum(rate, [{"params": parameters[:2]}, {"params": parameters[2:], "learning_rate": 2.0}])


JOBS = {
    "momentum": lambda: Job(slipping(3.0)),
    "finite under Adam": lambda: Job(slipping(30.0, 0.003), adam),
    "two optimizers": lambda: Job(slipping(3.0), in_two_parts),
    "groups": lambda: Job(slipping(3.0), in_groups),
    "scaler": lambda: Job(slipping(3.0), scaler=enabled_scaler(8.0)),
}


@pytest.mark.parametrize("stop_at", ["backward", "update", "update on a busy device"])
@pytest.mark.parametrize("name", JOBS)
def test_the_snapshot_comes_back_bit_for_bit(name, stop_at, monkeypatch):
    if "busy" in stop_at:
        monkeypatch.setattr(Scans, "is_ready", lambda scans: False)
    job = JOBS[name]()
    with nanwatch.attach(job.model, on_fault="rollback", stop_at=stop_at.split()[0]) as watch:
        fault = job.train_until_fault(watch)
        assert (fault.action, fault.rollback.step, len(watch.faults)) == ("rollback", LAST_SNAPSHOT, 1)
        assert job.state() == job.states[LAST_SNAPSHOT]
    assert SLIP <= fault.onset <= SLIP + 3
    assert job.schedule.last_epoch == len(job.states)


def test_a_rollback_in_the_middle_of_an_accumulation_drops_its_gradients():
    job = Job(slipping(3.0), accumulation=3)
    with nanwatch.attach(job.model, on_fault="rollback", stop_at="backward") as watch:
        fault = job.train_until_fault(watch)
        assert job.state() == job.states[3 * LAST_SNAPSHOT]
        assert not any(weight.grad.numpy().any() for weight in job.model.parameters() if weight.grad is not None)
    assert fault.rollback.step == 3 * LAST_SNAPSHOT


def test_a_finite_blow_up_with_no_one_rate_is_not_told_to_look_for_an_op():
    def make(schedule, parameters):
        return [*adam(schedule, parameters[2:]), *adam(0.001, parameters[:2])]

    job = Job(slipping(30.0, 0.003), make)
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        fault = job.train_until_fault(watch)
    assert fault.is_finite
    assert "check the learning rate" in fault.advice


def test_a_late_rollback_in_an_accumulation_keeps_only_the_next_micro_batch():
    """The check of a micro-batch runs at the next call of the model, and that call then starts from the snapshot."""
    job = Job(slipping(3.0), accumulation=3)
    with nanwatch.attach(job.model, on_fault="rollback", stop_at="update") as watch:
        fault = job.train_until_fault(watch)
    twin = Job(slipping(3.0), accumulation=3)
    twin.train(3 * LAST_SNAPSHOT)
    twin.states = job.states[:-1]  # so that it gets the same batch
    twin.train(1)
    assert fault.step == len(job.states) - 2
    assert job.state() == twin.state()
    assert gradients_of(job.model) == gradients_of(twin.model)


def gradients_of(model):
    return [weight.grad.numpy().tobytes() for weight in model.parameters() if not weight.stop_gradient]


@pytest.mark.parametrize("make", [momentum, adam, pytest.param(adagrad, marks=needs_all_kernels)])
def test_a_rollback_to_the_start_goes_on_as_a_fresh_run_at_half_the_rate(make):
    job = Job(300.0, make)
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        assert job.train_until_fault(watch).rollback.step == 0
        twin = Job(150.0, make)
        twin.states = list(job.states)  # so that it gets the same batches
        job.train(2)
    twin.train(2)
    assert job.state() == twin.state()


def test_a_loaded_optimizer_goes_back_to_what_it_loaded():
    with paddle.utils.unique_name.guard():
        first = Job(0.02)
        first.train(20)
    with paddle.utils.unique_name.guard():
        job = Job(3.0)
        job.model.set_state_dict(first.model.state_dict())
        job.optimizers[0].set_state_dict(first.optimizers[0].state_dict())
        with nanwatch.attach(job.model, on_fault="rollback") as watch:
            assert job.train_until_fault(watch).rollback.step == 0
            assert job.state() == first.state()


SCHEDULES = {
    "piecewise": lambda: slipping(3.0),
    "warm-up": lambda: paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(6.0, 500), 200, 0.0, 6.0),
    "lambda": lambda: paddle.optimizer.lr.LambdaDecay(0.02, lambda step: 1 + 200 * (step > SLIP)),
    "constant": lambda: 4.0,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_is_halved_under_any_schedule_and_the_schedule_is_untouched(name):
    job = Job(SCHEDULES[name](), lambda rate, parameters: [paddle.optimizer.SGD(rate, parameters=parameters)])
    (optimizer,) = job.optimizers
    weight = job.model[-1].bias
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train_until_fault(watch)
        rate = optimizer.get_lr()
        job.loss(0).backward()
        expected = weight.numpy() - 0.5 * rate * weight.grad.numpy()
        optimizer.step()
        np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-4)
        assert optimizer.get_lr() == rate


def test_each_rollback_is_counted_and_the_last_one_allowed_is_followed_by_a_stop(capfd, warned):
    job = Job(slipping(300.0))
    with pytest.raises(nanwatch.NonFiniteError) as stop:  # noqa: SIM117
        with nanwatch.attach(job.model, on_fault="rollback", max_rollbacks=2) as watch:
            job.train(1000)
    assert [fault.action for fault in watch.faults] == ["rollback", "rollback", "raise"]
    assert [(fault.rollback.count, fault.rollback.rate_factor) for fault in watch.faults[:2]] == [(1, 0.5), (2, 0.25)]
    assert "gives up after 2 rollbacks" in " ".join(stop.value.fault.notes)
    assert len([message for message in warned() if "went back to step 96" in message]) == 2
    assert "multiply your rate by 0.25 when you resume" in capfd.readouterr().err
    main(["report", "--json"])
    report = json.loads(capfd.readouterr().out)
    assert (report["rollbacks"], report["skipped"]) == (2, 0)


def test_a_bad_batch_is_only_skipped():
    job = Job(0.02)
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(40)
        before = job.state()
        job.model(tensor(np.full((4, 8), np.nan))).mean().backward()
        job.update()
    assert ([fault.action for fault in watch.faults], job.state()) == (["skip"], before)


def test_an_update_that_ruins_the_weights_is_rolled_back():
    job = Job(slipping(1e38, at=20), adam)
    with nanwatch.attach(job.model, job.optimizers, on_fault="rollback") as watch:
        job.train(20)
        job.optimizers[0]._beta1 = 1.0  # the update now divides by 0
        fault = job.train_until_fault(watch)
        assert (fault.action, is_finite(job.model)) == ("rollback", True)


def test_a_callable_may_choose_a_rollback_and_is_not_asked_about_a_finite_blow_up(warned):
    job = Job(slipping(3.0))
    with nanwatch.attach(job.model, on_fault=lambda fault: "rollback") as watch:
        assert job.train_until_fault(watch).action == "rollback"
    warned()
    job = JOBS["finite under Adam"]()
    with nanwatch.attach(job.model, on_fault=lambda fault: "raise") as watch:
        job.train(160)
    assert (watch.faults, len(warned())) == ([], 1)


def test_the_loss_scale_goes_back_too():
    job = JOBS["scaler"]()
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(SLIP)
        job.scaler._scale = paddle.full([1], 2.0)  # as its overflows would
        job.train_until_fault(watch)
    assert job.scaler.state_dict()["scale"].item() == 8.0


def test_a_watched_average_goes_back_with_its_model():
    job = Job(slipping(3.0))
    average = copy.deepcopy(job.model)
    averages = []
    with nanwatch.attach(job.model, on_fault="rollback") as watch, nanwatch.attach(average, on_fault="rollback"):
        while True:
            averages.append(state(average))
            job.step()
            if watch.faults:
                break
            for mean, weight in zip(average.parameters(), job.model.parameters()):
                mean.set_value(0.9 * mean.numpy() + 0.1 * weight.numpy())
        assert state(average) == averages[LAST_SNAPSHOT]


def test_models_that_share_an_optimizer_go_back_together_and_halve_its_rate_once():
    job = Job(slipping(3.0))
    body = nn.Sequential(*list(job.model)[:3])
    head = nn.Sequential(*list(job.model)[3:])
    job.model = nn.Sequential(body, head)
    with nanwatch.attach(body, on_fault="rollback") as first, nanwatch.attach(head, on_fault="rollback") as second:
        while not first.faults + second.faults:
            job.step()
        assert job.state() == job.states[LAST_SNAPSHOT]
        job.step()
    twin = Job(1.5)
    twin.optimizers[0].set_lr(0.02)
    twin.train(LAST_SNAPSHOT)
    twin.optimizers[0].set_lr(1.5)
    twin.states = job.states[:-1]
    twin.step()
    assert job.state() == twin.state()


def test_a_base_that_is_unfrozen_gets_a_snapshot_of_its_own():
    base = nn.Sequential(nn.Linear(8, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 8))
    job = Job(0.002, model=nn.Sequential(base, network()))
    for weight in base.parameters():
        weight.stop_gradient = True
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(20)
        for weight in base.parameters():
            weight.stop_gradient = False
        job.optimizers[0].set_lr(30.0)
        fault = job.train_until_fault(watch)
        weights = state(job.model)
    assert (fault.rollback.step, weights) == (20, job.states[20][: len(weights)])


def test_the_checkpoints_of_the_undone_steps_are_not_named_later():
    job = Job(slipping(3.0))
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(50)
        paddle.save(job.model.state_dict(), "good.pdparams")
        job.train(53)
        paddle.save(job.model.state_dict(), "wreck.pdparams")
        job.train_until_fault(watch)
        job.model(tensor(np.full((4, 8), np.nan))).mean().backward()
        job.update()
    assert [os.path.basename(fault.last_checkpoint) for fault in watch.faults] == ["good.pdparams"] * 2


def test_attach_says_at_once_what_it_cannot_roll_back(warned):
    model = network()
    nanwatch.attach(model, paddle.optimizer.LBFGS(parameters=model.parameters()), on_fault="rollback").detach()
    nanwatch.attach(model, on_fault="rollback", snapshot_limit=100).detach()
    first, second = warned()
    assert "cannot roll back the state of LBFGS" in first
    assert "more than the snapshot_limit of 100" in second
    with pytest.raises(ValueError, match="snapshot_limit is 0"):
        nanwatch.attach(model, on_fault="rollback", snapshot_limit=0)


def test_weights_that_are_updated_by_hand_are_not_rolled_back():
    model = nn.Linear(4, 1)
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model, on_fault="rollback"):
        for _ in range(200):
            model(batch()).square().mean().backward()
            for weight in model.parameters():
                weight.set_value(weight - 3 * weight.grad)
            model.clear_gradients()
    assert "No optimizer updates these weights" in " ".join(stop.value.fault.notes)


def test_a_run_gets_through_and_learns():
    job = Job(slipping(1.0))
    with nanwatch.attach(job.model, on_fault="rollback", max_rollbacks=6) as watch:
        job.train(600)
    x, y = regression(0)
    assert {fault.action for fault in watch.faults} == {"rollback"}
    assert float((job.model(x) - y).square().mean()) < float(y.var()) / 4


@needs_all_kernels
def test_lookahead_rolls_back_with_the_optimizer_inside_it():
    def make(schedule, parameters):
        return [paddle.incubate.LookAhead(paddle.optimizer.Momentum(schedule, parameters=parameters))]

    def velocities():
        state = job.optimizers[0].inner_optimizer.state_dict()
        return [value.numpy().tobytes() for value in state.values() if paddle.is_tensor(value)]

    job = Job(slipping(3.0), make)
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(LAST_SNAPSHOT)
        good_velocities = velocities()
        fault = job.train_until_fault(watch)
        assert fault.onset_steps[-1].learning_rate == 3.0
        assert (job.state(), velocities()) == (job.states[LAST_SNAPSHOT], good_velocities)

        job.step()
        bias = job.model[-1].bias
        velocity = job.optimizers[0].inner_optimizer._get_accumulator("velocity", bias).numpy()
        moved = np.frombuffer(job.states[-1][len(job.model.state_dict()) - 1], "float32") - bias.numpy()
    assert np.allclose(moved, 1.5 * velocity, rtol=1e-3)


def test_a_loss_that_stays_far_too_large_does_not_move_the_onset_back():
    job = Job(0.02)
    loss = job.loss
    job.loss = lambda step: loss(step) * (1 + 1e5 * (step >= SLIP))
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        first = job.train_until_fault(watch)
        second = job.train_until_fault(watch)
    assert (first.rollback.step, second.rollback.step) == (LAST_SNAPSHOT, LAST_SNAPSHOT)
    assert second.onset == first.step + 1

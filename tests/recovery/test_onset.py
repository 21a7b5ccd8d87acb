"""The story of a blow-up: when it began, its numbers, and the checkpoint from before it."""

import json
import math
import os
import runpy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from nanwatch.cli import main
from nanwatch.report import lead_up, onset
from nanwatch.report.trend import Trend
from nanwatch.storage.checkpoints.blow_ups import blown_up
from tests.corpora.runs.harness import RUNS, run_watched
from tests.recovery.jobs import SLIP, Job, regression, slipping
from tests.recovery.test_rollback import adam
from tests.support import fault_of, tensor

NOISY = sorted(RUNS.glob("noisy/*.py"))
DIVERGING = sorted(RUNS.glob("diverging/*.py"))
# These slide downhill for tens of steps first, so their labels are a matter of judgement.
GRADUAL = (
    "accumulation_without_dividing",
    "batchnorm_cnn_squared_error",
    "slow_growth_past_the_stable_rate",
    "transformer_adam_warmup",
)


@pytest.mark.parametrize("path", NOISY, ids=lambda path: path.stem)
def test_a_noisy_healthy_run_gets_nothing(path):
    run = run_watched(runpy.run_path(str(path))["train"], on_fault="rollback")
    assert (run.faults, run.warnings) == ([], [])


@pytest.mark.parametrize("path", DIVERGING, ids=lambda path: path.stem)
def test_the_onset_of_a_divergence(path):
    program = runpy.run_path(str(path))
    tolerance = 5
    if path.stem in GRADUAL:
        tolerance = 100
    assert abs(run_watched(program["train"]).onset - program["ONSET"]) <= tolerance


def test_the_report_has_the_real_numbers_and_none_of_the_faulty_step(capfd, warned):
    job = Job(slipping(3.0))
    losses = []
    loss = job.loss

    def note_loss(seed):
        losses.append(loss(seed))
        return losses[-1]

    job.loss = note_loss
    fault = fault_of(job.model, lambda: job.train(200))
    warned()
    assert fault.onset == SLIP + 1
    assert [values.step for values in fault.onset_steps][1:3] == [SLIP, SLIP + 1]
    assert fault.onset_steps[-1].step == fault.step - 1
    for values in fault.onset_steps:
        assert values.loss == float(losses[values.step])
    assert [values.learning_rate for values in fault.onset_steps][1:3] == [0.02, 3.0]
    printed = capfd.readouterr().err
    assert "near step 101, after the learning rate had risen from 0.02 to 3" in printed
    assert 'keep the learning rate below 3. Or use on_fault="rollback"' in printed


def test_a_finite_blow_up_gets_one_warning_and_keeps_its_onset_however_long_it_lasts(warned):
    job = Job(slipping(30.0, 0.003), adam)
    twin = Job(slipping(30.0, 0.003), adam)

    def run():
        job.train(SLIP + 400)
        job.model(tensor(np.full((4, 8), np.nan))).mean().backward()

    fault = fault_of(job.model, run)
    twin.train(SLIP + 400)
    (message,) = warned()
    assert "near step 101" in message and "the largest output (at its peak in `" in message
    assert (fault.onset, job.state()) == (SLIP + 1, twin.state())


def test_a_fault_in_a_calm_run_has_no_onset():
    job = Job(0.02)

    def run():
        job.train(60)
        (job.loss(0) - 1e3).log().backward()

    fault = fault_of(job.model, run)
    assert (fault.onset, fault.lead_up, fault.onset_steps) == (None, [], [])


def trend_of(steps, output_at):
    random = np.random.RandomState(0)
    trend = Trend()
    for step in range(steps):
        output = output_at(step) * random.uniform(0.9, 1.1)
        trend.add(step, step, output**2, 0.1, [output, output], math.sqrt(output))
    return trend


@pytest.mark.parametrize(("calm", "bits_per_step", "tolerance"), [(50, 1, 1), (40_000, 1, 1), (40_000, 0.01, 150)])
def test_the_onset_is_found_however_long_the_run_and_its_growth(calm, bits_per_step, tolerance):
    trend = trend_of(calm + int(40 / bits_per_step), lambda step: 5 * 2 ** (bits_per_step * max(0, step - calm)))
    assert abs(onset.rise_at_end(trend.points, is_divergence=False).onset.step - calm) <= tolerance
    assert len(trend.points) < 2000


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 4, 8, 16], "x doubled every step since step 0, from 1 to 16"),
        ([1, 1.12, 1.25, 1.4, 1.57], "x grew 12% every step since step 0, from 1 to 1.57"),
        ([1, 1, 1, 1, 16], "x went from 1 at step 0 to 16 at step 4"),
        ([0.5, -1, -2, -4, -8], "x went from 0.5 at step 0 to -8 at step 4"),
    ],
)
def test_a_rate_of_growth_is_given_only_if_it_held_throughout(values, expected):
    assert lead_up.describe_growth("x", range(5), [float(value) for value in values]) == expected


def saving_run(job, name_at):
    def run():
        for step in range(200):
            job.step()
            if step % 2:
                paddle.save(job.model.state_dict(), name_at(step))

    return run


def test_the_last_checkpoint_and_the_scan_are_from_before_the_blow_up(capfd, warned):
    job = Job(slipping(3.0))
    fault = fault_of(job.model, saving_run(job, "out/step_{}.pdparams".format))
    warned()
    assert os.path.basename(fault.last_checkpoint) == "step_99.pdparams"
    capfd.readouterr()
    assert main(["scan", "out", "--json"]) == 0
    assert os.path.basename(json.loads(capfd.readouterr().out)["newest_clean"]) == "step_99.pdparams"
    main(["scan", "out"])
    assert "step_103.pdparams, because its weights have blown up" in capfd.readouterr().out


@pytest.mark.parametrize("factor", [3, 10, 100])
def test_a_run_that_blows_up_from_its_first_update_has_its_onset_there(factor):
    """With no calm steps before it, the rise must not be taken for the run's noise."""
    trend = Trend()
    for step in range(16):
        size = 2.0 * factor**step
        trend.add(step, step, min(size, 50.0), 40.0, [size, 1.0], size)
    assert onset.fast_blow_up(trend.points).onset.step == 1


def test_a_crash_early_in_a_blow_up_names_the_checkpoint_from_before_it(capfd, warned):
    """No warning has come yet, since the growth has not lasted for long."""
    job = Job(slipping(3.0))
    with pytest.raises(OSError, match="disk"), nanwatch.attach(job.model):
        for step in range(SLIP + 5):
            job.step()
            paddle.save(job.model.state_dict(), f"out/step_{step}.pdparams")
        assert warned() == []
        raise OSError("disk")
    capfd.readouterr()
    main(["report"])
    assert "from before the blow-up: out/step_99.pdparams" in capfd.readouterr().out


def test_a_checkpoint_that_was_overwritten_or_deleted_is_not_named(warned):
    job = Job(slipping(3.0))
    assert fault_of(job.model, saving_run(job, lambda step: "latest.pdparams")).last_checkpoint is None

    def rotate(step):
        if 90 < step <= SLIP + 1:
            os.remove(f"step_{step - 2}.pdparams")
        return f"step_{step}.pdparams"

    job = Job(slipping(3.0))
    assert os.path.basename(fault_of(job.model, saving_run(job, rotate)).last_checkpoint) == "step_87.pdparams"
    warned()


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([1, 9, 20, 25], {}),
        ([1, 1e4], {1: 0}),
        ([3, 3.1, 9, 60, 70], {2: 1, 3: 1, 4: 1}),
        ([3, 3.1, 1e6, 3.2, 3.3], {2: 1}),
        ([3, 3.1, 9, 10], {}),
    ],
)
def test_which_checkpoints_have_blown_up(sizes, expected):
    assert blown_up(sizes) == expected


def test_a_run_that_goes_on_with_nan_has_not_come_back_from_its_blow_up(warned):
    job = Job(slipping(3.0))
    with nanwatch.attach(job.model, on_fault="warn") as watch:
        job.train(SLIP + 2)
        paddle.save(job.model.state_dict(), "last.pdparams")
        job.train(40)
        paddle.save(job.model.state_dict(), "last.pdparams")
    assert watch.faults[-1].harm.startswith("a save")
    assert watch.faults[-1].last_checkpoint is None
    warned()


def plain_network():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))


@pytest.mark.parametrize("growth_per_step", [1.0, 2.0, 10.0])
def test_outputs_that_follow_growing_targets_are_no_blow_up(growth_per_step):
    job = Job(0.01, adam, model=plain_network())

    def loss(step):
        x, y = regression(step)
        return F.mse_loss(job.model(x), y * (1 + growth_per_step * np.clip(step - SLIP, 0, 150)))

    def run():
        job.train(400)
        (-job.loss(400)).log().backward()

    job.loss = loss
    fault = fault_of(job.model, run)
    assert (fault.step, fault.onset) == (400, None)


@pytest.mark.parametrize(
    ("part", "words"), [(0, "at step 60 the largest output jumped"), (1, "at step 60 the loss jumped")]
)
@pytest.mark.parametrize("warms_up", [False, True])
def test_a_divergence_that_one_batch_set_off_is_not_blamed_on_the_rate(part, words, warms_up, warned):
    rate = 0.01
    if warms_up:
        rate = paddle.optimizer.lr.LinearWarmup(0.02, 120, 0.0, 0.02)
    job = Job(rate, model=plain_network())

    def loss(step):
        pair = [each.numpy() for each in regression(step)]
        if step == 60:
            pair[part][5, 0] = -99999
        return F.mse_loss(job.model(tensor(pair[0])), tensor(pair[1]))

    job.loss = loss
    fault = fault_of(job.model, lambda: job.train(200))
    warned()
    assert (fault.cause.kind, fault.onset, fault.samples) == ("batch", 60, [])
    assert words in fault.cause.why
    assert "learning rate" not in fault.advice


@pytest.mark.parametrize(
    ("rate", "name", "settings", "words"),
    [
        (-0.05, "Momentum", {}, "the learning rate is -0.05"),
        (0.001, "Momentum", {"momentum": 1.2}, "momentum is 1.2"),
        (0.001, "Momentum", {"weight_decay": 5e4}, "weight_decay is 5e+04"),
        (0.001, "SGD", {"weight_decay": 5e4}, "weight_decay is 5e+04"),
        (0.001, "AdamW", {"weight_decay": 5e4}, "weight_decay is 5e+04"),
        (0.01, "AdamW", {"weight_decay": -10.0}, "weight_decay is -10"),
        (0.01, "SGD", {"weight_decay": -20.0}, "weight_decay is -20"),
    ],
)
def test_a_setting_that_no_usual_rate_survives_is_named(rate, name, settings, words, warned):
    def make(rate, parameters):
        return [getattr(paddle.optimizer, name)(rate, parameters=parameters, **settings)]

    job = Job(rate, make, model=plain_network())
    fault = fault_of(job.model, lambda: job.train(400))
    warned()
    assert fault.cause.kind == "optimizer"
    assert words in fault.cause.why


def test_a_weight_that_trains_at_a_multiple_of_the_rate_is_named(warned):
    def make(rate, parameters):
        groups = [{"params": parameters[:-2]}, {"params": parameters[-2:], "learning_rate": 500.0}]
        return [paddle.optimizer.Momentum(rate, parameters=groups)]

    job = Job(0.01, make, model=plain_network())
    fault = fault_of(job.model, lambda: job.train(200))
    warned()
    assert "4.weight trains at 500 times those" in " ".join(fault.notes)


def test_no_one_rate_is_blamed_when_the_optimizers_differ(warned):
    def make(schedule, parameters):
        slipping_one = paddle.optimizer.Momentum(schedule, parameters=parameters[2:])
        return [slipping_one, paddle.optimizer.SGD(0.0123, parameters=parameters[:2])]

    job = Job(slipping(3.0), make)
    fault = fault_of(job.model, lambda: job.train(200))
    warned()
    assert (fault.cause.kind, fault.onset) == ("divergence", SLIP + 1)
    assert "0.0123" not in " ".join([fault.advice, *fault.lead_up])


def test_outputs_on_their_way_up_to_large_targets_are_no_blow_up():
    job = Job(0.02, adam, model=plain_network())

    def loss(step):
        x, y = regression(step)
        return F.mse_loss(job.model(x), 1e5 + 1e4 * y)

    job.loss = loss
    with nanwatch.attach(job.model, on_fault="rollback") as watch:
        job.train(300)
    assert watch.faults == []


def test_outputs_that_grow_smoothly_under_a_loss_with_no_floor_get_their_warning(warned):
    job = Job(0.1, adam, model=plain_network())

    def loss(step):
        x, y = regression(step)
        entropy = F.cross_entropy(job.model(x), y.argmax(axis=1))
        if step < SLIP:
            return entropy
        return -entropy

    job.loss = loss
    with nanwatch.attach(job.model):
        job.train(400)
    (message,) = warned()
    assert "began to blow up" in message

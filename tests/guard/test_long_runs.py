"""A run that goes on after a fault: it survives what it may skip, and its log says what happened."""

import contextlib
import logging
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from nanwatch.cli import main
from tests.support import Net, adam, batch, fault_of, state, train


def with_skips(count, **options):
    model = Net()
    with nanwatch.attach(model, on_fault="skip", **options):
        train(model, adam(model), [batch(), batch(poison=np.nan)] * count)


@pytest.mark.parametrize("action", ["ignore", "always", "error"])
def test_skips_reach_stderr_once_whatever_the_filters_say(action, capfd):
    with warnings.catch_warnings(record=True):
        warnings.simplefilter(action, nanwatch.NanWatchWarning)
        with_skips(37)
    lines = capfd.readouterr().err.splitlines()
    assert len([line for line in lines if "The batch was skipped" in line]) == 8
    assert lines[-1].startswith("nanwatch: 37 of 74 steps were skipped.")
    main(["report"])
    assert "37 of 74 steps were skipped." in capfd.readouterr().out


def test_every_skip_is_a_warning_and_a_log_record(warned, capfd):
    handlers = [logging.FileHandler("train.log"), logging.StreamHandler()]
    for handler in handlers:
        logging.getLogger().addHandler(handler)
    try:
        with_skips(20)
    finally:
        for handler in handlers:
            logging.getLogger().removeHandler(handler)
            handler.close()
    with open("train.log") as file:
        logged = file.read()
    assert (len(warned()), logged.count("The batch was skipped"), logged.count("Why: ")) == (20, 20, 1)
    printed = capfd.readouterr().err
    assert (printed.count("The batch was skipped"), printed.count("Why: ")) == (7, 1)


def test_a_real_log_writer_gets_the_peaks_and_the_skips(warned):
    visualdl = pytest.importorskip("visualdl")
    model = Net()
    with visualdl.LogWriter("board", file_name="vdlrecords.1.log") as writer:
        with_skips(2, writer=writer)
    warned()
    reader = visualdl.LogReader(file_path="board/vdlrecords.1.log")
    assert [(each.id, each.value) for each in reader.get_data("scalar", "nanwatch/skips")] == [(1, 1), (3, 2)]
    peak = reader.get_data("scalar", "nanwatch/largest_output")[0].value
    assert peak == pytest.approx(model.first(batch()).abs().max().item())


def test_a_writer_that_fails_ends_nothing(warned):
    class Closed:
        def add_scalar(self, tag, value, step):
            raise OSError("closed")

    model = Net()
    with nanwatch.attach(model, writer=Closed()) as watch:
        train(model, adam(model), [batch()] * 3)
    assert (watch.step, len(warned())) == (3, 1)


def cross_entropy(p):
    return F.binary_cross_entropy(p, paddle.ones_like(p))


def own_check(p):
    if np.isnan(p.numpy()).any():
        raise ValueError("matrix contains invalid numeric entries")
    return p.square().mean()


class Detector(nn.Layer):
    """Its loss is inside forward."""

    def __init__(self, loss):
        super().__init__()
        paddle.seed(0)
        self.norm = nn.BatchNorm1D(4)
        self.linear = nn.Linear(4, 4)
        self.loss = loss

    def forward(self, x):
        return self.loss(F.sigmoid(self.linear(self.norm(x / x.abs().sum(1, keepdim=True)))))


def blank():
    return batch() * paddle.to_tensor([[1.0], [1], [0], [1], [1], [1]])


@pytest.mark.parametrize("options", [{}, {"level": "step"}, {"level": "op"}, {"stop_at": "update"}], ids=str)
@pytest.mark.parametrize("loss", [cross_entropy, own_check])
def test_a_skip_survives_a_forward_that_raises(loss, options, warned):
    twin = Detector(loss)
    model = Detector(loss)
    twin_optimizer = adam(twin)
    optimizer = adam(model)
    train(twin, twin_optimizer, [batch(0), batch(1), batch(2)])
    with nanwatch.attach(model, on_fault="skip", **options) as watch:
        train(model, optimizer, [batch(0), blank(), batch(1), batch(poison=np.nan), batch(2)])
    assert state(model, optimizer) == state(twin, twin_optimizer)
    found = [(fault.step, fault.op, fault.action, fault.samples[0].position) for fault in watch.faults]
    assert (found, len(warned())) == ([(1, "divide", "skip", 2), (3, None, "skip", 2)], 2)


def test_too_many_survived_calls_stop_the_run(warned):
    model = Detector(own_check)
    fault = fault_of(model, lambda: train(model, adam(model), [blank()] * 5), on_fault="skip", max_skips=2)
    assert (fault.step, len(warned())) == (2, 2)


@pytest.mark.parametrize("poison", [None, np.nan])
def test_any_other_exception_passes_unchanged(poison):
    error = KeyError("mine")

    def loss(p):
        raise error

    model = Detector(loss)
    with nanwatch.attach(model, on_fault="skip") as watch:
        with pytest.raises(KeyError) as caught:
            model(batch(poison=poison))
        assert (caught.value is error, error.__context__, watch.faults) == (True, None, [])


def test_by_default_the_forwards_own_exception_stands():
    model = Detector(own_check)
    with pytest.raises(ValueError, match="invalid numeric"), nanwatch.attach(model):
        model(blank())


@pytest.mark.parametrize("loss", [paddle.mean, own_check])
@pytest.mark.parametrize("policy", ["warn", lambda fault: "warn"])
def test_a_bad_validation_sample_warns_and_training_still_stops(policy, loss, warned, capfd):
    model = Detector(loss)
    with contextlib.suppress(nanwatch.NonFiniteError), nanwatch.attach(model, on_eval_fault=policy) as watch:
        train(model, adam(model), [batch()])
        model.eval()
        with paddle.no_grad():
            results = [model(each) for each in (blank(), batch(), blank())]
        model.train()
        model.loss = paddle.mean
        train(model, adam(model), [blank()])
    assert [(fault.training, fault.action) for fault in watch.faults] == [(False, "warn"), (True, "raise")]
    (warning,) = warned()
    assert (len(results), "(evaluation)" in warning, "may now be corrupted" in watch.faults[0].state) == (
        3,
        True,
        False,
    )
    assert "without dropping a step: 2" in capfd.readouterr().err

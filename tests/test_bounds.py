"""The weights are not read after an update that cannot have harmed them. No harm may slip through that proof."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

import nanwatch
from nanwatch.framework import optimizers
from nanwatch.guard.bounds import Bound
from nanwatch.guard.updates import Updates
from tests.support import Net, adam, batch, fault_of, is_finite, tensor, train

kinds = paddle.optimizer
MAKERS = [
    lambda rate, decay, **common: kinds.SGD(rate, weight_decay=decay, **common),
    lambda rate, decay, **common: kinds.Momentum(rate, 0.99, weight_decay=decay, **common),
    lambda rate, decay, **common: kinds.Momentum(rate, use_nesterov=True, rescale_grad=8.0, **common),
    lambda rate, decay, **common: kinds.Momentum(rate, weight_decay=paddle.regularizer.L1Decay(decay), **common),
    lambda rate, decay, **common: kinds.Adam(rate, 0.99, 0.0, weight_decay=decay, **common),
    lambda rate, decay, **common: kinds.AdamW(rate, epsilon=1.0, weight_decay=decay, **common),
]
powers = st.integers(-12, 6).map(lambda power: 10.0**power)


@given(st.sampled_from(MAKERS), powers, powers.filter(lambda decay: decay < 1e6), st.lists(powers, min_size=2))
def test_the_bound_holds_for_any_gradients(make, rate, decay, sizes):
    weight = paddle.create_parameter([3], "float32", attr=paddle.ParamAttr(learning_rate=2.0))
    optimizer, bound = make(rate, decay, parameters=[weight]), None
    for size in sizes:
        weight.grad = tensor([size, -size, size / 1000])
        optimizer.step()
        largest = np.abs(weight.numpy()).max()
        bound = bound and bound.after_update(rate, size)
        if bound:
            assert largest <= bound.weights * 1.0001
        else:
            moments = [np.abs(each.tensor.numpy()).max() for each in optimizers.state_of(optimizer)]
            bound = Bound(
                float(largest), float(max([largest, *moments])), optimizers.settings_of(optimizer, [weight]), 0
            )


def test_an_ordinary_run_seldom_reads_its_weights(monkeypatch):
    scans, queue = [], Updates._queue_scan
    monkeypatch.setattr(Updates, "_queue_scan", lambda *args: scans.append(queue(*args)))
    model = Net()
    with nanwatch.attach(model):
        train(model, adam(model), [batch()] * 140)
    assert 2 <= len(scans) <= 4


def make_rate_huge(model, optimizer):
    optimizer.set_lr(1e38)
    model.middle.function = lambda h: h * 100


@pytest.mark.parametrize(
    "spoil",
    [
        make_rate_huge,
        lambda model, optimizer: optimizer.set_lr(float("nan")),
        lambda model, optimizer: setattr(optimizer, "_momentum", float("inf")),
        lambda model, optimizer: next(iter(optimizer._accumulators["velocity"].values())).scale_(float("nan")),
        lambda model, optimizer: setattr(optimizer, "_grad_clip", nn.ClipGradByValue(float("inf"), float("inf"))),
    ],
)
def test_a_harmful_update_after_proven_ones_has_its_own_step_number(spoil):
    model = Net()
    optimizer = kinds.Momentum(0.01, parameters=model.parameters())

    def run():
        train(model, optimizer, [batch()] * 10)
        spoil(model, optimizer)
        train(model, optimizer, [batch()] * 10)

    fault = fault_of(model, run)
    assert (fault.phase, fault.step) == ("optimizer", 10)


def test_a_save_reads_the_weights_whatever_the_proof_says():
    model = Net()
    with nanwatch.attach(model):
        train(model, adam(model), [batch()] * 10)
        address = model.last.bias.data_ptr()
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 1).from_address(address))[0] = np.nan
        assert not is_finite(model)
        with pytest.raises(nanwatch.NonFiniteError):
            paddle.save(model.state_dict(), "weights.pdparams")

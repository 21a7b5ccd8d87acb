"""Non-finite values that do no harm raise no alarm; a NaN swallowed by accident earns one warning."""

import os

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from tests.support import Apply, Net, adam, batch, state, tensor, train

INF = float("inf")
MASKS = {
    "full": lambda x: x + paddle.triu(paddle.full([6, 4], -INF), 1),
    "where": lambda x: paddle.where(x > 0, x, paddle.full_like(x, -INF)),
    "masked_fill": lambda x: paddle.masked_fill(x, x < 0, -INF),
    "from numpy": lambda x: x + tensor(np.triu(np.full((6, 4), -INF), 1)),
    "log of a mask": lambda x: x + paddle.log(paddle.tril(paddle.ones([6, 4]))),
    "the lowest float under a temperature": lambda x: (x + (x < 0).astype("float32") * np.finfo("float32").min) / 0.5,
    "log_softmax": lambda x: F.log_softmax(x + paddle.triu(paddle.full([6, 4], -INF), 1)),
}


class Counting(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.cache = function, 0, []

    def forward(self, x):
        self.calls += 1
        self.cache.append(np.random.rand())
        return self.function(x)


@pytest.mark.parametrize("level", ["step", "layer", "op"])
@pytest.mark.parametrize("mask", MASKS)
def test_masked_logits_in_evaluation(mask, level):
    model = nn.Sequential(nn.Linear(4, 4), Counting(MASKS[mask]))
    model.eval()
    np.random.seed(0)
    with nanwatch.attach(model, level=level) as watch, paddle.no_grad():
        for seed in range(4):
            model(batch(seed))
    assert (watch.faults, model[1].calls, model[1].cache) == ([], 4, np.random.RandomState(0).rand(4).tolist())
    assert os.listdir() == []


def test_a_buffer_reset_to_inf_between_steps():
    model = Net()
    model.register_buffer("best", paddle.zeros([2]))
    optimizer = adam(model)
    with nanwatch.attach(model) as watch:
        for _ in range(3):
            train(model, optimizer, [batch()])
            model.best = paddle.full([2], INF)
            train(model, optimizer, [batch()])
            model.best = paddle.zeros([2])
        paddle.save(model.state_dict(), "model.pdparams")
    assert watch.faults == []


@pytest.mark.parametrize(
    "reset",
    [
        lambda best: best.fill_(INF),
        lambda best: best.set_value(paddle.full_like(best, INF)),
        lambda best: best.set_value(paddle.ones([2]) * INF),
        lambda best: best.set_value(paddle.log(tensor([0, 1]))),
    ],
)
def test_an_infinity_written_to_a_buffer_between_steps_runs_no_forward_twice(reset):
    calls = []
    model = Net(lambda x: (calls.append(1), x)[1])
    model.register_buffer("best", paddle.zeros([2]))
    optimizer = adam(model)
    with nanwatch.attach(model) as watch:
        train(model, optimizer, [batch()])
        reset(model.best)
        train(model, optimizer, [batch()])
        paddle.save(model.state_dict(), "model.pdparams")
    assert (watch.faults, len(calls)) == ([], 2)


@pytest.mark.parametrize(
    "reset",
    [
        lambda model: setattr(model, "best", paddle.ones([2]) * INF),
        lambda model: setattr(model, "best", tensor([INF, INF])),
        lambda model: setattr(model, "best", tensor([INF]).tile([2])),
        lambda model: model.best.set_value(tensor([INF, INF])),
        lambda model: model.best.copy_(tensor([INF, INF]), False),
    ],
)
def test_a_buffer_that_forward_resets_to_inf(reset):
    model = Net(lambda x: (reset(model), x)[1])
    model.register_buffer("best", paddle.zeros([2]))
    with nanwatch.attach(model) as watch:
        train(model, adam(model), [batch()] * 2)
    assert (watch.faults, model.best.tolist()) == ([], [INF, INF])


def test_a_mask_cached_in_a_buffer_by_forward():
    class Caching(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", None)

        def forward(self, x):
            self.mask = paddle.triu(paddle.full([6, 4], -INF), 1) if self.mask is None else self.mask
            return F.softmax(x + self.mask)

    model = nn.Sequential(nn.Linear(4, 4), Caching())
    with nanwatch.attach(model) as watch:
        train(model, adam(model), [batch()] * 4)
    assert watch.faults == []


def test_a_weight_that_forbids_a_choice():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax())
    model[0].bias.set_value(np.array([0, -INF, 0], "float32"))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with nanwatch.attach(model, optimizer) as watch:
        train(model, optimizer, [batch()] * 3)
    assert watch.faults == []


def test_another_models_nan_is_not_ours():
    model, other = Net(), Net()
    with nanwatch.attach(model) as watch:
        other(batch(poison=np.nan)).sum().backward()
    assert watch.faults == []


def test_an_input_handed_back_is_not_an_output():
    model = Apply(lambda x, labels: (x * 2, labels))
    with nanwatch.attach(model) as watch, paddle.no_grad():
        model(batch(), batch(poison=np.nan))
    assert watch.faults == []


def side_branch(absorb):
    root = Apply(lambda x: paddle.sqrt(x.detach()))
    model = Net(lambda x: x + absorb(root(x)), norm=True)
    model.middle.root = root
    return model


@pytest.mark.parametrize(
    ("absorb", "warnings"),
    [(F.relu, 1), (paddle.nan_to_num, 0), (lambda y: paddle.where(paddle.isnan(y), paddle.zeros_like(y), y), 0)],
)
def test_a_swallowed_nan_earns_one_warning_and_a_masked_one_none(absorb, warnings, warned):
    plain, model = side_branch(absorb), side_branch(absorb)
    train(plain, adam(plain), map(batch, range(4)))
    with nanwatch.attach(model) as watch:
        train(model, adam(model), map(batch, range(4)))
    messages = warned()
    assert (watch.faults, len(messages), state(model)) == ([], warnings, state(plain))
    assert all("relu in middle" in message and "produced by sqrt in middle.root" in message for message in messages)


def evaluated(absorb):
    """Its first layer gives NaN for an input that holds NaN, and `absorb` makes a number of that."""
    model = nn.Sequential(nn.Linear(4, 4), Apply(absorb), nn.Linear(4, 2))
    model.eval()
    return model


@pytest.mark.parametrize("level", ["step", "layer"])
def test_a_nan_that_is_swallowed_in_the_only_evaluation_call_earns_its_warning(level, warned):
    model = evaluated(F.relu)
    with nanwatch.attach(model, level=level), paddle.no_grad():
        model(batch(poison=np.nan))
    (message,) = warned()
    assert "relu in 1" in message


@pytest.mark.parametrize(("absorb", "warnings"), [(F.relu, 1), (paddle.nan_to_num, 0)])
@pytest.mark.parametrize("bad_calls", [[5], [5, 6, 7, 8]])
def test_a_nan_that_is_swallowed_in_a_later_evaluation_call_earns_one_warning(absorb, warnings, bad_calls, warned):
    model = evaluated(absorb)
    with nanwatch.attach(model), paddle.no_grad():
        for call in range(10):
            model(batch(poison=np.nan if call in bad_calls else None))
    messages = warned()
    assert len(messages) == warnings
    assert all("the output of 0 held NaN" in message for message in messages)


def test_growth_is_announced_once_and_dated(warned):
    model, ahead = Net(lambda x: x), []
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model) as watch:
        for step in range(200):
            model.clear_gradients()
            (model(batch()).sum() * 2.0 ** max(0, step - 12)).backward()
            ahead += [watch.step for _ in warned()]
    (warned_at,) = ahead
    assert 5 < stop.value.fault.step - warned_at < 30
    assert any(
        line.startswith("the largest gradient") and "doubled every step since step 12" in line
        for line in stop.value.fault.lead_up
    )


def test_a_cache_passed_to_the_model_is_never_advanced_twice():
    class Cache:
        def __init__(self):
            self.length = 0

    def decode(x, cache):
        cache.length += 1
        return MASKS["full"](x)

    model, cache = Apply(decode), Cache()
    with nanwatch.attach(model) as watch, paddle.no_grad():
        model(batch(), cache)
    assert (watch.faults, cache.length) == ([], 1)

"""An infinity that the program means is silent and runs no code twice. One from a kernel stops at its op."""

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from tests.support import Apply, Net, adam, assert_blames, batch, fault_of, tensor, train

INF = float("inf")
MASKS = {
    "+Inf by where": lambda x: paddle.where(x > 0, x, paddle.full_like(x, INF)),
    "-Inf by masked_fill": lambda x: paddle.masked_fill(x, x < 0, -INF),
    "an element": lambda x: (lambda y: (y.__setitem__((0, 0), INF), y)[1])(x.clone()),
    "from NumPy": lambda x: x + tensor(np.triu(np.full((6, 4), -INF), 1)),
    "+Inf from NumPy": lambda x: x + tensor(np.triu(np.full((6, 4), INF), 1)),
    "log of a mask": lambda x: x + paddle.log(paddle.tril(paddle.ones([6, 4]))),
    "a mask over an overflow": lambda x: paddle.where(x > 0, 1 / paddle.clip(x, 0), paddle.full_like(x, INF)),
}


def evaluate(model, batches, *extra):
    with paddle.no_grad():
        for inputs in batches:
            model(inputs, *extra)


def calls_in_silence(function, batches, way="__call__"):
    """How often a layer's hook runs in a watched evaluation."""
    calls = []
    model = nn.Sequential(nn.Identity(), Apply(function))
    model[1].register_forward_post_hook(lambda *_: calls.append(1))
    with nanwatch.attach(model) as watch:
        evaluate(getattr(model, way), batches)
    assert watch.faults == []
    return len(calls)


@pytest.mark.parametrize("way", ["__call__", "forward"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_in_every_batch(mask, way):
    assert calls_in_silence(MASKS[mask], map(batch, range(8)), way) == 8


@pytest.mark.parametrize("mask", list(MASKS)[:2])
def test_a_mask_that_picks_nothing_in_the_first_batches(mask):
    assert calls_in_silence(MASKS[mask], [batch().abs(), batch(1).abs(), batch(2), batch().abs(), batch(3)]) == 5


@pytest.mark.parametrize("mask", list(MASKS)[:3])
def test_a_mask_in_a_branch_that_the_first_batches_do_not_take(mask):
    def function(x):
        return MASKS[mask](x) if (x < 0).any() else x

    assert calls_in_silence(function, [batch().abs(), batch(1).abs(), batch(2), batch(3)]) == 4


@pytest.mark.parametrize("infinity", [INF, -INF])
def test_a_mask_that_a_later_call_is_given(infinity):
    calls = []
    model = Apply(lambda x, mask: (calls.append(1), x + mask)[1])
    with nanwatch.attach(model) as watch:
        for value in (0, 0, infinity, infinity):
            evaluate(model, [batch()], tensor([0, value, 0, 0]))
    assert (watch.faults, len(calls)) == ([], 4)


def overflow(x):
    return paddle.exp(x)  # culprit


def underflow(x):
    return paddle.log(paddle.clip(90 - x, 0))  # culprit


@pytest.mark.parametrize("healthy_batches", [0, 3])
@pytest.mark.parametrize(("function", "op"), [(overflow, "exp"), (underflow, "log")])
def test_a_kernels_infinity_stops_at_its_op(function, op, healthy_batches):
    model = nn.Sequential(Apply(function))
    batches = [*map(batch, range(healthy_batches)), batch(poison=100)]
    assert_blames(fault_of(model, lambda: evaluate(model, batches)), op, layer="0")


@pytest.mark.parametrize("healthy_batches", [0, 3])
def test_an_overflow_beside_a_mask_stops_at_its_op(healthy_batches):
    model = nn.Sequential(Apply(lambda x: overflow(x) + tensor([0, 0, 0, -INF])))
    batches = [*map(batch, range(healthy_batches)), batch(poison=100)]
    assert_blames(fault_of(model, lambda: evaluate(model, batches)), "exp", layer="0")


@pytest.mark.parametrize("healthy_batches", [0, 3])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("infinity", [INF, -INF])
def test_an_overflow_among_masked_elements_stops_at_its_op(infinity, sign, healthy_batches):
    def masked(x):
        scores = sign * overflow(x)
        return paddle.where(x < -1, paddle.full_like(scores, infinity), scores)

    model = nn.Sequential(Apply(masked))
    batches = [*map(batch, range(healthy_batches)), batch() * 100]
    assert_blames(fault_of(model, lambda: evaluate(model, batches)), "exp", layer="0")


def test_an_overflow_in_a_linear_layer_is_not_taken_for_the_models_mask():
    model = nn.Sequential(nn.Linear(4, 4), Apply(MASKS["+Inf by where"]))
    model[0].weight.set_value(np.full((4, 4), 4, "float32"))
    fault = fault_of(model, lambda: evaluate(model, [batch(), batch(1), batch(poison=3e38)]))
    assert (fault.op, fault.layer) == ("matmul", "0")


def test_a_buffer_that_a_later_forward_resets_runs_nothing_twice():
    calls = []

    def reset_in_third_call(x):
        calls.append(1)
        if len(calls) == 3:
            model.best.fill_(INF)
        return x

    model = Net(reset_in_third_call)
    model.register_buffer("best", paddle.zeros([2]))
    with nanwatch.attach(model) as watch:
        train(model, adam(model), [batch()] * 5)
    assert (watch.faults, len(calls)) == ([], 5)


def test_a_buffer_that_overflows_in_a_model_with_masks_is_a_fault():
    def accumulate(x):
        model.total = paddle.exp(x.detach().sum(0) * 0 + tensor([1, 2, 3, 100]))  # culprit
        return paddle.minimum(x, paddle.full_like(x, INF))

    model = Net(accumulate)
    model.register_buffer("total", paddle.zeros([4]))
    assert_blames(fault_of(model), "exp")

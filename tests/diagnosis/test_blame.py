"""The right op, in programs of many shapes."""

import collections
import copy
import dataclasses
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import nanwatch
from nanwatch.replay.rerun import CannotRerun
from tests.support import Apply, Net, adam, assert_blames, batch, fault_of, state, tensor

INF = float("inf")
NAN = float("nan")


@pytest.fixture(params=["step", "layer", "op"])
def level(request):
    return request.param


def log(x):
    return paddle.log(x - 100)  # culprit


def kink(x):
    return x + paddle.sqrt(x - x.detach())  # culprit


def operator(x):
    return x / (x - x)  # culprit


def by_scalar_zero(x):
    return x / 0.0  # culprit


def times_inf(x):
    return x * INF  # culprit


def written(x):
    x = x * 1
    x[1, 2] = NAN  # culprit
    return x


def in_place(x):
    y = x.detach() * 0
    y.reciprocal_()  # culprit
    return x * y


def after_harmless_nan(x):
    masked = paddle.where(x > 0, paddle.sqrt(x.detach()), x)
    return paddle.acos(masked + 50)  # culprit


def beside_discarded_nan(x):
    discarded = paddle.log(x.detach() - 100)
    kept = paddle.sqrt(x.detach() - 100)  # culprit
    return x + paddle.concat([discarded, kept], axis=1)[:, 4:]


def among_missing_data(x):
    data = tensor(np.where(np.arange(24).reshape(6, 4) == 0, np.nan, 0))
    ratio = data / data  # culprit
    return x + paddle.where(paddle.isnan(data), paddle.zeros_like(data), ratio)


def overflow_beside_mask(x):
    scores = paddle.exp(x + 200)  # culprit
    return F.softmax(scores + paddle.triu(paddle.full([6, 4], -INF), 1))


def mask_times_zero(x):
    logits = x + paddle.triu(paddle.full([6, 4], -INF), 1)
    return F.softmax(logits).round() * logits  # culprit


def whole_row_masked(x):
    keep = tensor(np.arange(24).reshape(6, 4) > 3)
    return F.softmax(x + paddle.log(keep))  # culprit


def nothing_to_pool(x):
    padded = paddle.where(tensor(np.arange(24).reshape(6, 4) < 4, "bool"), paddle.full_like(x, -INF), x)
    return x + padded.max(axis=1, keepdim=True)  # culprit


def overflow_completes_a_mask(x):
    mask = tensor(np.where(np.arange(24).reshape(6, 4) % 4, -INF, -3e38))
    scores = (x * 0 - 3e38) + mask  # culprit
    return F.softmax(scores)


def complex_division(x):
    z = paddle.complex(x, x)
    return paddle.real(z / (z - z))  # culprit


def raw_alias(x):
    return paddle.tensor.linalg.matmul(x * 1e30, paddle.full([4, 4], 1e30))  # culprit


FORWARD = {
    log: "log",
    operator: "divide",
    by_scalar_zero: "divide",
    times_inf: "multiply",
    written: "set_value",
    in_place: "reciprocal",
    after_harmless_nan: "acos",
    beside_discarded_nan: "sqrt",
    among_missing_data: "divide",
    overflow_beside_mask: "exp",
    mask_times_zero: "multiply",
    whole_row_masked: "softmax",
    nothing_to_pool: "max",
    overflow_completes_a_mask: "add",
    complex_division: "divide",
    raw_alias: "matmul",
}


@pytest.mark.parametrize("function", FORWARD, ids=lambda function: function.__name__)
def test_forward(function, level):
    assert_blames(fault_of(Net(function), level=level), FORWARD[function])


def behind_a_dropped_inf(x):
    clipped = (x + 1).clip(min=0)
    kinked = clipped + paddle.asin(clipped - clipped.detach() + tensor(clipped.numpy() > 0))  # culprit
    return kinked.sqrt()


def learned_temperature(x):
    return F.softmax((x.detach() + paddle.triu(paddle.full([6, 4], -INF), 1)) * x.abs().mean())  # culprit


def hooked(x):
    x = x * 1
    x.register_hook(lambda gradient: gradient / (gradient - gradient))  # culprit
    return x


def one_of_many_consumers(x):
    return paddle.tanh(x) + kink(x) + x.square()


BACKWARD = {
    kink: "sqrt",
    behind_a_dropped_inf: "asin",
    learned_temperature: "multiply",
    hooked: "divide",
    one_of_many_consumers: "sqrt",
}


@pytest.mark.parametrize("function", BACKWARD, ids=lambda function: function.__name__)
def test_backward(function, level):
    assert_blames(fault_of(Net(function), level=level), BACKWARD[function], phase="backward")


def without_nan(x):
    return paddle.where(x.isnan(), paddle.zeros_like(x), x)


def test_a_nan_that_is_dropped_behind_a_norm_and_comes_back_in_its_backward(level):
    norm = nn.BatchNorm1D(4, weight_attr=False, bias_attr=False)
    assert_blames(fault_of(Net(lambda x: without_nan(norm(log(x)))), level=level), "log")


def test_an_op_that_cannot_run_again_is_not_blamed_for_the_nan_in_its_input(monkeypatch):
    def refuse(call, device):
        raise CannotRerun("no kernel")

    monkeypatch.setattr("nanwatch.diagnose.blame.propagation.rerun", refuse)
    assert_blames(fault_of(Net(lambda x: without_nan(paddle.sin(log(x))))), "log")


def test_the_backward_of_a_norm_gets_a_verdict():
    model = Net(norm=True)
    fault = fault_of(model, lambda: (model(batch() * 1e-3) * 1e37).mean().scale(20).backward())
    assert (fault.op, fault.phase, fault.verdict) == ("batch_norm", "backward", "precision")


@pytest.mark.parametrize(("function", "op", "phase"), [(log, "log", "forward"), (kink, "sqrt", "backward")])
class TestAround:
    def test_large_tensors(self, function, op, phase, level):
        model = Net(lambda x: function(x + 1) + x)
        assert_blames(
            fault_of(model, lambda: model(paddle.ones([9000, 4])).sum().backward(), level=level), op, phase=phase
        )

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_recompute(self, function, op, phase, level, reentrant):
        inner = Apply(function)
        model = Net(lambda x: recompute(inner, x * 2, use_reentrant=reentrant, preserve_rng_state=reentrant))
        model.middle.inner = inner
        assert_blames(fault_of(model, level=level), op, "middle.inner", phase)

    def test_through_a_later_recompute(self, function, op, phase, level):
        model = Net(lambda x: function(recompute(Apply(paddle.tanh), x)))
        assert_blames(fault_of(model, level=level), op, phase=phase)

    def test_recompute_of_the_whole_model(self, function, op, phase, level):
        model = Net(function)
        x = batch()
        x.stop_gradient = False
        assert_blames(fault_of(model, lambda: recompute(model, x).sum().backward(), level=level), op, phase=phase)

    def test_loss_outside(self, function, op, phase, level):
        model = Net()
        assert_blames(
            fault_of(model, lambda: Apply(function)(model(batch())).sum().backward(), level=level), op, None, phase
        )

    def test_forward_called_directly(self, function, op, phase, level):
        model = Net(function)
        assert_blames(fault_of(model, lambda: model.forward(batch()).sum().backward(), level=level), op, phase=phase)

    def test_result_left_in_an_attribute(self, function, op, phase, level):
        def stash(x):
            model.middle.penalty = function(x).mean()
            return x

        model = Net(stash)
        run = lambda: (model(batch()).sum() + model.middle.penalty).backward()  # noqa: E731
        assert_blames(fault_of(model, run, level=level), op, phase=phase)

    def test_graph_older_than_the_last_backward(self, function, op, phase, level):
        generator = Net(function)
        critic = nn.Linear(2, 1)

        def run():
            with nanwatch.attach(critic, level=level):
                fake = generator(batch())
                critic(paddle.ones([6, 2])).sum().backward()
                critic(fake).sum().backward()

        fault = fault_of(generator, run, level=level)
        assert_blames(fault, op, phase=phase)
        assert fault.step == 1

    def test_paddle_grad_of_the_weights(self, function, op, phase, level):
        model = Net(function)
        assert_blames(
            fault_of(model, lambda: paddle.grad(model(batch()).sum(), model.parameters()), level=level), op, phase=phase
        )

    def test_sparse_gradients(self, function, op, phase, level):
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), Apply(function))
        assert_blames(
            fault_of(model, lambda: model(tensor([1, 2], "int64")).sum().backward(), level=level), op, "1", phase
        )

    def test_host_randomness_and_counters(self, function, op, phase, level):
        class Moody(nn.Layer):
            calls = 0

            def forward(self, x):
                self.calls += 1
                draws[self.calls].append((np.random.randn(), random.random()))
                if self.calls == 5:
                    return function(x)
                return x

        draws = collections.defaultdict(list)
        model = nn.Sequential(nn.Linear(4, 4), Moody())
        fault = fault_of(model, lambda: [model(batch()).sum().backward() for _ in range(9)], level=level)
        assert_blames(fault, op, "1", phase)
        assert (len(set(draws[5])), model[1].calls) == (1, 5)


def test_preprocessing_before_the_model(level):
    model = Net()
    assert_blames(fault_of(model, lambda: model(operator(batch())).sum().backward(), level=level), "divide", None)


def test_an_unwatched_model_in_the_graph_is_left_as_the_step_left_it():
    model = Net()
    other = Net(log, norm=True)
    twin = Net(log, norm=True)
    twin(batch())
    assert_blames(fault_of(model, lambda: (model(batch()) + other(batch())).sum().backward()), "log", None)
    assert state(other) == state(twin)


def test_a_model_that_overwrites_its_input(level):
    class Overwriting(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def forward(self, x):
            return self.linear(x.sqrt_())  # culprit

    model = Overwriting()
    run = lambda: [model(batch().abs() - (step == 5)).sum().backward() or model(tensor([[1] * 4])) for step in range(6)]  # noqa: E731
    assert_blames(fault_of(model, run, level=level), "sqrt", "")


def test_a_layer_added_after_attach():
    model = Net()

    def run():
        model(batch()).sum().backward()
        model.middle = nn.Sequential(nn.Linear(4, 4), Apply(log))
        model(batch()).sum().backward()

    assert_blames(fault_of(model, run), "log", "middle.1")


def test_the_watch_that_owns_the_layer_gets_the_fault():
    first = Net()
    second = nn.Sequential(nn.Linear(2, 2), Apply(log))
    with nanwatch.attach(first) as one, nanwatch.attach(second) as two, pytest.raises(nanwatch.NonFiniteError):
        second(first(batch())).sum().backward()
    assert (one.faults, [fault.layer for fault in two.faults]) == ([], ["1"])


@dataclasses.dataclass
class Sample:
    features: dict


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_bad_batch_is_named_by_argument_key_and_sample(value, level):
    class Nested(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def forward(self, *, layer):
            return {"out": [self.linear(layer.features.pop("dense")[1])]}

    model = Nested()
    run = lambda: model(layer=Sample({"dense": [batch(), batch(poison=value)]}))["out"][0].square().sum().backward()  # noqa: E731
    fault = fault_of(model, run, level=level)
    assert (fault.phase, fault.verdict, fault.op, fault.device_specific) == ("input", "data", None, False)
    assert (fault.subject, fault.output.samples, fault.output.first_bad) == ("layer.features['dense'][1]", [2], [2, 1])


def test_nan_written_into_a_batch_is_data():
    model = Net()

    def run():
        x = batch()
        x[3, 0] = NAN
        model(x).sum().backward()

    fault = fault_of(model, run)
    assert (fault.phase, fault.subject, fault.output.samples) == ("input", "x", [3])


def test_a_label_masked_too_late_is_named_by_its_variable():
    model = Net()

    def run():
        labels = batch(poison=NAN)[:, :2].numpy()
        labels = tensor(labels)
        error = (model(batch()) - labels).square()
        paddle.where(paddle.isnan(labels), paddle.zeros_like(error), error).sum().backward()

    fault = fault_of(model, run)
    assert (fault.phase, fault.subject) == ("input", "labels")
    assert "too late" in " ".join(fault.notes)


@pytest.mark.parametrize("how", ["set_state_dict", "set_value", "unseen"])
def test_a_weight_spoiled_between_steps_is_not_laid_on_the_optimizer(how):
    model = Net()
    optimizer = adam(model)
    spoiled = np.full((4, 2), NAN, "float32")

    def run():
        model(batch()).sum().backward()
        optimizer.step()
        if how == "set_state_dict":
            model.set_state_dict({**model.state_dict(), "last.weight": spoiled})
        elif how == "set_value":
            model.last.weight.set_value(spoiled)
        else:
            model.last.weight.get_tensor().set(spoiled, paddle.CPUPlace())
        model(batch()).sum().backward()

    fault = fault_of(model, run)
    assert (fault.phase, fault.subject, fault.layer, fault.step, fault.verdict) == (
        "parameter",
        "last.weight",
        "last",
        1,
        "data",
    )


def test_a_running_statistic_of_the_users_own(level):
    class Tracker(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("energy", paddle.zeros([4]))

        def forward(self, x):
            self.energy = 0.9 * self.energy + paddle.exp(x.detach() + 200).mean(axis=0)  # culprit
            return x

    model = nn.Sequential(nn.Linear(4, 4), Tracker())
    before = state(model)
    fault = fault_of(model, level=level)
    assert_blames(fault, "exp", "1")
    assert (fault.harm, fault.verdict, state(model)) == ("1.energy", "precision", before)


class InNumPy(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, spoil_forward):
        return tensor(x.numpy() * (NAN if spoil_forward else 1))

    @staticmethod
    def backward(ctx, gradient):
        return tensor(gradient.numpy() * NAN)


in_numpy = InNumPy.apply


def test_a_pylayer_that_was_bound_to_a_global_before_the_watch():
    model, bound = Net(), in_numpy
    fault = fault_of(model, lambda: in_numpy(model(batch()), False).sum().backward())
    assert (fault.op, fault.phase) == ("InNumPy", "backward")
    assert in_numpy is bound


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_pylayer_that_computes_outside_paddle(phase, level):
    fault = fault_of(Net(lambda x: InNumPy.apply(x, phase == "forward")), level=level)  # culprit
    assert_blames(fault, "InNumPy", phase=phase)
    assert "There is no repro.py: InNumPy runs Python code of its own." in fault.notes


@pytest.mark.parametrize("mode", ["eval", "no_grad"])
@pytest.mark.parametrize("function", [log, lambda x: paddle.log(x * 0)])  # culprit
def test_evaluation(mode, function, level):
    model = nn.Sequential(nn.Linear(4, 4), Apply(function))
    if mode == "eval":
        model.eval()
    with paddle.set_grad_enabled(mode == "eval"):
        assert_blames(fault_of(model, lambda: model(batch()), level=level), "log", "1")


def once(function):
    """Goes wrong on its first call only, by way of state that no replay can rewind."""
    calls = []

    def first_time_only(x):
        if calls:
            return x
        calls.append(1)
        return function(x)

    return first_time_only


def test_a_fault_that_does_not_replay_names_the_layer_and_no_op():
    fault = fault_of(Net(once(log)))
    assert (fault.op, fault.layer, fault.verdict, fault.device_specific) == (None, "middle", "unknown", None)
    assert 'level="op"' in fault.reason


def test_a_replay_that_goes_wrong_elsewhere_is_not_believed():
    calls = []
    model = nn.Sequential(nn.Linear(4, 4), Apply(once(log)), Apply(lambda x: calls.append(1) or operator(x)))
    fault = fault_of(model)
    assert (fault.op, fault.layer, len(calls)) == (None, "1", 2)


@pytest.mark.parametrize(("function", "op", "phase"), [(log, "log", "forward"), (kink, "sqrt", "backward")])
def test_level_op_needs_no_replay(function, op, phase):
    assert_blames(fault_of(Net(once(function)), level="op"), op, phase=phase)


def test_transient(monkeypatch):
    real = paddle._C_ops.sin
    spoil = once(lambda y: tensor(y.numpy() * NAN))
    monkeypatch.setattr(paddle._C_ops, "sin", lambda x: spoil(real(x)))
    fault = fault_of(Net(lambda x: x + paddle.sin(x)), level="op")  # culprit
    assert_blames(fault, "sin")
    assert (fault.verdict, fault.device_specific) == ("transient", None)


@pytest.mark.parametrize("error", [MemoryError, ZeroDivisionError])
def test_a_diagnosis_that_fails_still_stops_and_names_the_layer(error):
    calls = []

    def fragile(x):
        calls.append(1)
        if len(calls) > 1:
            raise error
        return log(x)

    model = Net(fragile, norm=True)
    before = state(model)
    fault = fault_of(model)
    assert (fault.op, fault.layer, fault.verdict) == (None, "middle", "unknown")
    assert {MemoryError: "not enough memory"}.get(error, error.__name__) in fault.reason
    assert state(model) == before


def test_ranges_and_verdict():
    model = nn.Sequential(Apply(lambda x: paddle.exp(x)), nn.Linear(3, 1))  # culprit
    fault = fault_of(model, lambda: model(tensor([[1, -0.25, 3], [2, 100, -7]])).sum().backward())
    (given,) = fault.inputs
    output = fault.output
    assert (given.shape, given.dtype, given.min, given.max, given.abs_min, given.first_bad) == (
        [2, 3],
        "float32",
        -7,
        100,
        0.25,
        None,
    )
    assert (output.nan, output.posinf, output.neginf, output.first_bad) == (0, 1, 0, [1, 1])
    assert (fault.verdict, fault.device_specific) == ("precision", False)


def test_a_batch_cut_from_a_larger_tensor_is_described_as_the_batch():
    model = Net()
    rows = np.ones((60, 4))
    rows[[16, 50], 1] = NAN
    data = tensor(rows)
    fault = fault_of(model, lambda: [model(data[start : start + 6]).sum().backward() for start in range(0, 60, 6)])
    assert (fault.step, fault.subject, fault.output.shape, fault.output.samples) == (2, "x", [6, 4], [4])


def test_a_target_computed_under_no_grad_before_the_model(level):
    model = Net()

    def run():
        with paddle.no_grad():
            target = log(batch())[:, :2]
        F.mse_loss(model(batch()), target).backward()

    assert_blames(fault_of(model, run, level=level), "log", None)


def test_a_write_through_a_view(level):
    def through_view(x):
        y = x.detach() * 0
        y.reshape([-1]).log_()  # culprit
        return x * y

    assert_blames(fault_of(Net(through_view), level=level), "log")


def test_copies_of_tensors_on_the_way(level):
    model = Net(lambda x: x + log(copy.deepcopy(x.detach())))
    assert_blames(fault_of(model, lambda: model(copy.deepcopy(batch())).sum().backward(), level=level), "log")


def test_a_second_backward_through_a_retained_graph(level):
    model = Net()

    def run():
        output = model(batch())
        output.sum().backward(retain_graph=True)
        kink(output).sum().backward()

    fault = fault_of(model, run, level=level)
    assert_blames(fault, "sqrt", None, "backward")
    assert fault.step == 1


def test_a_cell_called_many_times_in_one_step(level):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), Apply(lambda x: x))

    def run():
        hidden = batch()
        for turn in range(40):
            hidden = model(kink(hidden) if turn == 2 else hidden)
        hidden.square().sum().backward()

    before = state(model)
    assert_blames(fault_of(model, run, level=level), "sqrt", None, "backward")
    assert state(model) == before


def test_an_inf_that_reaches_only_running_statistics(level):
    model = nn.Sequential(Apply(lambda x: paddle.exp(x * 100)), nn.BatchNorm1D(4), Apply(paddle.nan_to_num))  # culprit
    fault = fault_of(model, level=level)
    assert_blames(fault, "exp", "0")
    assert fault.harm == "1._mean"


def test_a_layer_that_hands_on_a_sublayers_output_beside_another_tensor():
    inner = Apply(log)
    pair = Apply(lambda x: (inner(x), x * 2))
    model = Net(lambda x: pair(x)[0])
    model.middle.inner = inner
    model.middle.pair = pair
    assert_blames(fault_of(model), "log", "middle.inner")


@pytest.mark.skipif(not hasattr(paddle.linalg, "matrix_exp"), reason="Paddle 2 has no matrix_exp")
@pytest.mark.parametrize(("poison", "op"), [(None, "sum"), (np.nan, None)])
def test_a_function_that_returns_nan_on_purpose_is_not_blamed_for_the_constant(poison, op):
    model = Apply(lambda x: paddle.linalg.matrix_exp(x[:4] * 0 + 2e38))
    fault = fault_of(model, paddle.no_grad()(lambda: model(batch(poison=poison))))
    assert (fault.op, fault.verdict == "data") == (op, op is None)

"""Runs whose cause is easily mistaken, and look-alikes of them. The kinds of cause are model-labelled.

Each function is given a random generator, and returns a model with a function that makes one whole training step.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.faulty_models import mlp
from tests.support import enabled_scaler

MISLEADING_RUNS = {}


def run(kind, words):
    """Add a run to the corpus, with its kind of cause and some words that the cause or the advice must have."""

    def register(build):
        MISLEADING_RUNS[build.__name__] = build, kind, words
        return build

    return register


def train(name, watching):
    """Train a run of the corpus inside the context `watching(model)`."""
    build, _, _ = MISLEADING_RUNS[name]
    paddle.seed(0)
    random = np.random.RandomState(0)
    model, step = build(random)
    with watching(model):
        for number in range(1500):
            step(floats(random.randn(8, 6)), number)


def floats(values):
    return paddle.to_tensor(np.asarray(values, "float32"))


def momentum(model, rate):
    return paddle.optimizer.Momentum(rate, parameters=model.parameters())


def adam(model, rate):
    return paddle.optimizer.Adam(rate, parameters=model.parameters())


def usual_loop(model, loss, rate=0.01, make_optimizer=momentum):
    optimizer = make_optimizer(model, rate)

    def step(x, number):
        loss(x).backward()
        optimizer.step()
        optimizer.clear_grad()

    return model, step


def deep(width=4):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, width))


def linear(width=4):
    """Build a model that has no ReLU, so that a high rate cannot end its growth by killing every unit."""
    return nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, width))


def signs(x, low, high):
    """Make labels outside Paddle, as a data set does."""
    return floats(np.where(x.numpy()[:, :4] > 0, high, low))


def regression(model, x):
    return F.mse_loss(model(x), x[:, :4] - x[:, 2:])


# Targets that break the precondition of their loss.


@run("batch", "holds 255")
def logits_against_a_mask_of_255_beside_dice(random):
    model = deep()

    def loss(x):
        logits = model(x)
        mask = signs(x, 0, 255)
        dice = 1 - 2 * (F.sigmoid(logits) * mask).sum() / (F.sigmoid(logits).sum() + mask.sum())
        return F.binary_cross_entropy_with_logits(logits, mask) + dice

    return usual_loop(model, loss)


@run("batch", "holds -1")
def logits_against_labels_of_minus_one(random):
    model = deep()
    return usual_loop(model, lambda x: F.binary_cross_entropy_with_logits(model(x), signs(x, -1, 1)), 0.05)


@run("batch", "holds 2")
def integer_labels_that_count_from_one(random):
    model = deep()

    def loss(x):
        labels = paddle.to_tensor(1 + (x.numpy()[:, :4] > 0).astype("int64"))
        return F.binary_cross_entropy_with_logits(model(x), labels.astype("float32"))

    return usual_loop(model, loss, 0.05)


@run("batch", "holds 255")
def written_out_cross_entropy_against_255(random):
    model = deep()

    def loss(x):
        p = F.sigmoid(model(x))
        mask = signs(x, 0, 255)
        return -(mask * paddle.log(p) + (1 - mask) * paddle.log(1 - p)).mean()

    return usual_loop(model, loss, 0.01, adam)


@run("formula", "the target -1")
def labels_that_the_program_maps_to_signs(random):
    model = deep()
    return usual_loop(model, lambda x: F.binary_cross_entropy_with_logits(model(x), 2 * signs(x, 0, 1) - 1), 0.05)


@run("batch", "sum to")
def several_hot_soft_labels(random):
    model = deep()
    return usual_loop(model, lambda x: F.cross_entropy(model(x), signs(x, 0, 1), soft_label=True), 0.05)


@run("formula", "targets must be between 0 and 1")
def teacher_logits_as_soft_labels(random):
    model = deep()
    teacher = floats(random.randn(6, 4))
    return usual_loop(model, lambda x: F.cross_entropy(model(x), x @ teacher, soft_label=True), 0.05)


@run("divergence", "learning rate")
def missing_labels_of_255_that_are_masked(random):
    model = linear()

    def loss(x):
        labels = floats(random.choice([0, 1, 255], (8, 4)))
        is_known = (labels != 255).astype("float32")
        return (F.binary_cross_entropy_with_logits(model(x), labels, reduction="none") * is_known).mean()

    return usual_loop(model, loss, 50.0)


@run("divergence", "learning rate")
def true_soft_labels_at_a_high_rate(random):
    model = linear()
    return usual_loop(model, lambda x: F.cross_entropy(model(x), F.softmax(x[:, :4]), soft_label=True), 50.0)


# A loss with no floor.


@run("formula", "log_softmax")
def likelihood_of_raw_scores(random):
    model = deep()
    return usual_loop(model, lambda x: F.nll_loss(model(x), x[:, :4].argmax(1)))


@run("formula", "log_softmax")
def divergence_from_raw_scores(random):
    model = deep()
    return usual_loop(model, lambda x: F.kl_div(model(x), F.softmax(x[:, :4]), reduction="batchmean"))


@run("formula", "negative sign")
def cross_entropy_with_the_wrong_sign(random):
    model = deep()
    return usual_loop(model, lambda x: -F.cross_entropy(model(x), x[:, :4].argmax(1)))


@run("formula", "no lower bound")
def prior_term_with_the_wrong_sign(random):
    model = deep(8)

    def loss(x):
        mean, log_variance = model(x).chunk(2, 1)
        return F.mse_loss(mean, x[:, :4]) + 0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(1).mean()

    return usual_loop(model, loss)


@run("formula", "no lower bound")
def policy_gradient_on_actions_that_the_policy_did_not_draw(random):
    model = deep()

    def loss(x):
        actions = random.randint(4, size=8)
        rewards = np.where(actions == x.numpy()[:, :4].argmax(1), 1, -1)
        chosen = (F.log_softmax(model(x)) * floats(np.eye(4)[actions])).sum(1)
        return -(floats(rewards) * chosen).mean()

    return usual_loop(model, loss)


@run("divergence", "learning rate")
def likelihood_below_zero_and_then_a_high_rate(random):
    model = mlp()
    optimizer = momentum(model, 0.001)

    def step(x, number):
        if number == 60:
            optimizer.set_lr(0.5)
        (regression(model, x) / (2 * 0.3**2) + 20 * np.log(0.3)).backward()
        optimizer.step()
        optimizer.clear_grad()

    return model, step


@run("divergence", "learning rate")
def shifted_cross_entropy_below_zero_at_a_high_rate(random):
    model = linear()
    return usual_loop(model, lambda x: F.cross_entropy(model(x), x[:, :4].argmax(1)) - 100, 50.0)


# Gradients that are not cleared.


def loop_with(model, optimizer, after_update, accumulate=1):
    def step(x, number):
        regression(model, x).backward()
        if number % accumulate == accumulate - 1:
            optimizer.step()
            after_update()

    return model, step


@run("optimizer", "clear_grad()")
def clear_grad_without_parentheses(random):
    model = deep()
    optimizer = momentum(model, 0.01)
    return loop_with(model, optimizer, lambda: optimizer.clear_grad)


@run("optimizer", "clear_grad()")
def clear_grad_of_another_optimizer(random):
    model = deep()
    return loop_with(model, momentum(model, 0.01), momentum(mlp(), 0.01).clear_grad, accumulate=2)


@run("optimizer", "clear_grad()")
def only_the_first_layer_is_cleared(random):
    model = deep()
    return loop_with(model, momentum(model, 0.01), model[0].clear_gradients)


@run("optimizer", "clear_grad()")
def a_second_phase_that_no_longer_clears(random):
    model = linear()
    optimizer = momentum(model, 0.01)

    def step(x, number):
        regression(model, x).backward()
        optimizer.step()
        if number < 140:
            optimizer.clear_grad(set_to_zero=False)

    return model, step


@run("optimizer", "clear_grad()")
def adam_without_clear_grad(random):
    model = deep()
    optimizer = adam(model, 0.02)

    def step(x, number):
        scores = model(x)
        (scores.exp() - signs(x, 0, 3) * scores).mean().backward()
        optimizer.step()

    return model, step


@run("optimizer", "clear_grad()")
def a_working_scaler_without_clear_grad(random):
    model = deep()
    optimizer = momentum(model, 0.01)
    scaler = enabled_scaler(1.0)

    def step(x, number):
        scaler.scale(regression(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


@run("optimizer", "GradScaler")
def one_overflow_that_is_never_cleared(random):
    model = deep()
    optimizer = momentum(model, 0.01)
    scaler = enabled_scaler(1024.0)

    def step(x, number):
        loss = regression(model, x)
        if number == 6:
            loss = loss * 1e37
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


@run("divergence", "learning rate")
def a_large_loss_scale_that_shrinks_what_is_not_cleared(random):
    model = linear()
    optimizer = momentum(model, 0.5)
    scaler = enabled_scaler(1024.0)

    def step(x, number):
        scaler.scale(regression(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


@run("divergence", "learning rate")
def accumulation_at_a_high_rate(random):
    model = linear()
    optimizer = momentum(model, 0.2)
    return loop_with(model, optimizer, optimizer.clear_grad, accumulate=4)


@run("divergence", "learning rate")
def gradients_zeroed_by_hand_at_a_high_rate(random):
    model = linear()

    def zero():
        for weight in model.parameters():
            weight.grad.set_value(np.zeros(weight.shape, "float32"))

    return loop_with(model, momentum(model, 0.5), zero)


@run("divergence", "learning rate")
def two_players_that_clear_just_before_their_turn(random):
    model = nn.LayerList([mlp(6), mlp(1)])
    maker, judge = model
    optimizers = [momentum(maker, 0.1), momentum(judge, 0.1)]

    def step(x, number):
        optimizers[1].clear_grad()
        ((judge(x) - 1).square() + judge(maker(x).detach()).square()).mean().backward()
        optimizers[1].step()
        optimizers[0].clear_grad()
        (judge(maker(x)) - 1).square().mean().backward()
        optimizers[0].step()

    return model, step


# Data of a huge scale.


def pixels(x):
    return floats(np.clip(128 + 60 * x.numpy(), 0, 255))


@run("batch", "not normalized")
def pixels_up_to_255(random):
    model = deep()
    return usual_loop(model, lambda x: F.mse_loss(model(pixels(x)), x[:, :4]))


@run("batch", "not normalized")
def one_feature_in_the_thousands(random):
    model = nn.Linear(6, 4)
    return usual_loop(model, lambda x: F.mse_loss(model(floats(x.numpy() + [0, 0, 2000, 0, 0, 0])), x[:, :4]), 0.001)


@run("batch", "squared error")
def prices_as_targets(random):
    model = deep()
    return usual_loop(model, lambda x: F.mse_loss(model(x), floats(2e5 + 5e4 * x.numpy()[:, :4])), 0.001)


@run("batch", "not normalized")
def counts_in_the_thousands(random):
    model = deep()

    def loss(x):
        scores = model(x)
        return (scores.exp() - floats(random.poisson(3000, (8, 4))) * scores).mean()

    return usual_loop(model, loss)


@run("divergence", "learning rate")
def scaled_pixels_at_a_high_rate(random):
    model = linear()
    return usual_loop(model, lambda x: F.mse_loss(model(pixels(x) / 255), x[:, :4]), 3.0)


@run("divergence", "learning rate")
def pixels_into_a_norm_at_a_high_rate(random):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1D(6), linear())
    return usual_loop(model, lambda x: F.mse_loss(model(pixels(x)), x[:, :4]), 1.0)


@run("divergence", "learning rate")
def targets_from_the_model_by_way_of_numpy(random):
    model = mlp()
    return usual_loop(model, lambda x: F.mse_loss(model(x), floats(1 + 2 * model(x).numpy())), 0.1)


# Who supplied the element that is outside the domain.


@run("weights", "variance holds -0.002")
def frozen_norm_with_a_negative_variance_in_a_buffer(random):
    model = mlp()
    model.register_buffer("variance", floats([0.5, 3, -0.002, 1]))
    return usual_loop(model, lambda x: (model(x) * (model.variance + 1e-5).rsqrt()).mean())


@run("weights", "_variance holds -0.3")
def batch_norm_with_a_negative_variance(random):
    model = mlp(4, nn.BatchNorm1D(4, use_global_stats=True))
    model[3]._variance.set_value(floats([9, -0.3, -0.1, 1]))
    return usual_loop(model, lambda x: model(x).mean())


@run("formula", "subtract")
def correction_that_needs_two_events(random):
    model = mlp(1, nn.Sigmoid())

    def loss(x):
        events = random.randint(0, 9, (8, 6)).astype("float32")
        events[3] = [0, 0, 1, 0, 0, 0]
        return paddle.sqrt(0.1 * model(x) + (floats(events).mean(1, keepdim=True) - 1)).mean()

    return usual_loop(model, loss)


@run("batch", "holds -999")
def placeholder_behind_a_scale(random):
    model = mlp(1)

    def loss(x):
        rain = random.uniform(0, 30, (8, 1))
        rain[5] = -999
        return F.mse_loss(model(x), paddle.log(floats(rain) / 10 + 1))

    return usual_loop(model, loss)


# Where the precision was lost, and values that drift.


@run("rounding", "compute in float64")
def distances_from_expanded_squares(random):
    model = mlp()

    def loss(x):
        a = floats(300 + random.rand(8, 6))
        b = floats(a.numpy() + 0.01)
        squared = (a * a).sum(1) + (b * b).sum(1) - 2 * (a * b).sum(1)
        return (model(x)[:, 0] * paddle.sqrt(squared + 1e-8)).mean()

    return usual_loop(model, loss)


@run("rounding", "put a floor under the result of exp")
def variance_that_collapses_on_a_constant_target(random):
    model = mlp(1, bias_attr=nn.initializer.Constant(-35.0))

    def loss(x):
        return (
            -paddle.distribution.Normal(paddle.zeros([8, 1]), model(x).exp()).log_prob(floats(np.zeros([8, 1]))).mean()
        )

    return usual_loop(model, loss, 0.003, adam)


@run("rounding", "clip the result of tanh")
def squashed_action_that_drifts_to_its_limit(random):
    model = mlp(1, bias_attr=nn.initializer.Constant(5.0))
    return usual_loop(model, lambda x: paddle.log(1 - paddle.tanh(model(x)) ** 2).mean(), 0.003, adam)


# Huge weights, states of 0, and growth within one call.


def with_element(weight, value):
    values = weight.numpy().copy()
    values.flat[3] = value
    weight.set_value(values)


@run("weights", "2.weight")
def huge_element_before_a_softmax(random):
    model = mlp(4, nn.Softmax())
    with_element(model[2].weight, 3e38)
    return usual_loop(model, lambda x: regression(model, 5 * x))


@run("weights", "4.weight")
def huge_element_whose_gradients_ruin_the_rest(random):
    model = deep()
    with_element(model[4].weight, 1e20)
    return usual_loop(model, lambda x: regression(model, x * 0.1))


@run("weights", "4.weight")
def huge_element_whose_gradients_adam_squares(random):
    model = deep()
    with_element(model[4].weight, 1e15)
    return usual_loop(model, lambda x: regression(model, x), 0.01, adam)


@run("unknown", "Python number that is 0")
def ratio_to_a_running_mean_in_python(random):
    model = mlp()
    return usual_loop(model, lambda x: F.relu(model(x) - 50).mean() / 0.0)


@run("weights", "0.weight")
def huge_element_written_during_the_run(random):
    model = deep()
    _, usual_step = usual_loop(model, lambda x: regression(model, x))

    def step(x, number):
        if number == 9:
            with_element(model[0].weight, 1e30)
        usual_step(x, number)

    return model, step


@run("carried_state", "exactly 0")
def ratio_to_a_running_mean_in_a_buffer(random):
    model = mlp()
    model.register_buffer("average", paddle.zeros([2]))
    steps = []

    def loss(x):
        terms = paddle.stack([regression(model, x), F.relu(model(x) - 50).mean()])
        steps.append(None)
        if len(steps) > 3:
            return (terms / model.average).sum()
        model.average = 0.9 * model.average + 0.1 * terms.detach()
        return terms.sum()

    return usual_loop(model, loss)


class Unrolled(nn.Layer):
    def __init__(self, turn, turns, gain):
        super().__init__()
        self.cell = nn.Linear(6, 6, nn.initializer.Assign(gain * np.eye(6, dtype="float32")))
        self.turn = turn
        self.turns = turns

    def forward(self, state):
        for _ in range(self.turns):
            state = self.turn(self.cell, state)
        return state


@run("carried_state", "turns of a loop")
def recurrence_over_a_long_sequence(random):
    model = Unrolled(lambda cell, state: F.relu(cell(state)), 120, 2.5)
    return usual_loop(model, lambda x: model(x).mean())


@run("carried_state", "turns of a loop")
def integration_with_too_long_a_step(random):
    model = Unrolled(lambda cell, state: state - 4.0 * state + paddle.tanh(cell(state)), 100, 1.0)
    return usual_loop(model, lambda x: model(x).mean())


@run("carried_state", "within this one backward")
def gradient_through_a_long_recurrence_at_rest(random):
    model = Unrolled(lambda cell, state: paddle.tanh(cell(state)), 120, 2.5)
    return usual_loop(model, lambda x: model(x * 0).mean())


@run("carried_state", "200 time steps")
def relu_rnn_over_a_long_sequence(random):
    model = nn.SimpleRNN(6, 6, activation="relu", weight_hh_attr=nn.initializer.Constant(0.4))
    return usual_loop(model, lambda x: model(x.unsqueeze(1).tile([1, 200, 1]))[0].mean())


@run("weights", "from layer to layer")
def deep_stack_with_unit_weights(random):
    layers = [nn.Linear(64, 64, nn.initializer.Normal(0, 1)) for _ in range(50)]
    model = nn.Sequential(nn.Linear(6, 64), *layers)
    return usual_loop(model, lambda x: model(x).mean())


# Faults that come within a step or two of what set them off.


@run("divergence", "learning rate")
def one_update_of_adam_overflows_an_exp(random):
    model = nn.Sequential(deep(16), nn.ReLU(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))

    def loss(x):
        scores = model(x)
        return (scores.exp() - signs(x, 0, 3) * scores).mean()

    return usual_loop(model, loss, 1.0, adam)


@run("batch", "at step 20 the loss jumped")
def one_tiny_target_in_a_relative_error(random):
    model = deep()
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())

    def step(x, number):
        targets = random.rand(8, 4) + 1
        if number == 20:
            targets[3, 2] = 1e-8
        ((model(x) / floats(targets) - 1) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return model, step


@run("divergence", "learning rate")
def large_targets_that_the_bias_already_meets(random):
    model = linear()
    model[-1].bias.set_value(np.full(4, 50, "float32"))
    return usual_loop(model, lambda x: F.mse_loss(model(x), floats(x.numpy()[:, :4] + 50)), 2.0)


@run("weights", "variance holds -0.5")
def a_negative_variance_that_is_used_before_the_model(random):
    model = deep()
    model.register_buffer("variance", floats([1, -0.5, 1, 1, 1, 1]))
    return usual_loop(model, lambda x: regression(model, x * paddle.rsqrt(model.variance + 1e-5)))

"""Losses that go wrong at step 3, each with the kinds of cause that are right for it. The kinds are model-labelled.

Each is given the model's output `y` of shape [8, 4], a random `target` of that shape, and whether the step is the bad
one. `target` stands for the labels of a batch.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

FAULTY_LOSSES = {}
BAD_STEP = 3


def faulty_loss(*kinds):
    """Add a loss to the corpus, with the kinds of cause that are right for it."""

    def register(function):
        FAULTY_LOSSES[function.__name__] = function, kinds
        return function

    return register


def train(function, watching):
    """Train a small model with that loss up to the bad step, inside the context `watching(model)`."""
    paddle.seed(0)
    random = np.random.RandomState(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
    with watching(model):
        for step in range(BAD_STEP + 1):
            y = model(paddle.to_tensor(random.randn(8, 6).astype("float32")))
            function(y, random.uniform(0.5, 1.5, (8, 4)).astype("float32"), step == BAD_STEP).backward()
            optimizer.step()
            optimizer.clear_grad()


def with_row(target, bad, value, row=5):
    if bad:
        target[row] = value
    return paddle.to_tensor(target)


@faulty_loss("batch")
def relative_error_of_a_zero_target(y, target, bad):
    target = with_row(target, bad, 0)
    return ((y - target).abs() / target).mean()


@faulty_loss("batch")
def placeholder_in_a_log_target(y, target, bad):
    target = with_row(target, bad, -999)
    return (y - paddle.log1p(target)).square().mean()


@faulty_loss("batch")
def min_max_scaling_of_a_flat_row(y, target, bad):
    target = with_row(target, bad, 0.7)
    low, high = target.min(1, keepdim=True), target.max(1, keepdim=True)
    return (y - (target - low) / (high - low)).square().mean()


@faulty_loss("batch")
def standardising_a_flat_row(y, target, bad):
    target = with_row(target, bad, 1)
    return (y - (target - target.mean(1, keepdim=True)) / target.std(1, keepdim=True)).square().mean()


@faulty_loss("batch")
def cosine_with_an_empty_target(y, target, bad):
    target = with_row(target, bad, 0)
    return ((y * target).sum(1) / (y.norm(axis=1) * target.norm(axis=1))).mean()


@faulty_loss("batch")
def outlier_in_a_poisson_exposure(y, target, bad):
    target = with_row(target, bad, 5000)
    return paddle.exp(y + target).mean()


@faulty_loss("batch")
def row_that_is_all_padding(y, target, bad):
    keep = with_row(target, bad, 0) > 0
    return (F.softmax(paddle.where(keep, y, paddle.full_like(y, -np.inf))) * y).sum(1).mean()


@faulty_loss("batch")
def mean_over_a_sequence_of_no_length(y, target, bad):
    mask = (with_row(target, bad, 0) > 0).astype("float32")
    return ((y * mask).sum(1) / mask.sum(1)).mean()


@faulty_loss("batch", "formula")
def entropy_of_a_target_with_a_zero(y, target, bad):
    target = with_row(target, bad, [0, 1, 1, 1])
    return (target * (paddle.log(target) - F.log_softmax(y))).mean()


@faulty_loss("batch")
def nan_in_a_target(y, target, bad):
    return F.mse_loss(y, with_row(target, bad, np.nan))


@faulty_loss("rounding")
def log_of_a_saturated_sigmoid(y, target, bad):
    return -paddle.log(1 - F.sigmoid(y + (25 if bad else 0))).mean()


@faulty_loss("rounding")
def log_of_the_rest_of_a_cold_softmax(y, target, bad):
    return -paddle.log(1 - F.softmax(y / (0.01 if bad else 1))).mean()


@faulty_loss("rounding")
def softmax_by_hand(y, target, bad):
    weights = paddle.exp(y * (400 if bad else 1))
    return (weights / weights.sum(1, keepdim=True) * y).mean()


@faulty_loss("rounding")
def softplus_by_hand(y, target, bad):
    return paddle.log(1 + paddle.exp(y * (400 if bad else 1))).mean()


@faulty_loss("rounding")
def squash_correction_of_a_saturated_tanh(y, target, bad):
    return paddle.log(1 - paddle.tanh(y + (12 if bad else 0)).square()).mean()


@faulty_loss("rounding")
def epsilon_lost_beside_one(y, target, bad):
    return -paddle.log(1 - F.sigmoid(y + (30 if bad else 0)).clip(1e-9, 1 - 1e-9)).mean()


@faulty_loss("rounding")
def variance_by_cancellation(y, target, bad):
    shifted = y * 0.01 + (300 if bad else 0)
    return (shifted.square().mean(1) - shifted.mean(1).square()).sqrt().mean()


@faulty_loss("rounding")
def product_of_many_probabilities(y, target, bad):
    return -paddle.log(F.sigmoid(y).tile([1, 60 if bad else 1]).prod(1)).mean()


@faulty_loss("rounding")
def likelihood_that_underflows(y, target, bad):
    return -paddle.log(paddle.exp(-(y - (7 if bad else 0)).square()).prod(1)).mean()


@faulty_loss("too_few")
def std_of_one_sample(y, target, bad):
    rows = y[:1] if bad else y
    return (rows / (rows.std(0) + 1e-8)).mean()


@faulty_loss("too_few", "batch")
def mean_of_no_positives(y, target, bad):
    return y.mean() + paddle.masked_select(y, paddle.to_tensor(target) > (2 if bad else 1)).mean()


@faulty_loss("too_few", "batch")
def masked_mean_with_an_empty_mask(y, target, bad):
    mask = (paddle.to_tensor(target) > (2 if bad else 1)).astype("float32")
    return (y.square() * mask).sum() / mask.sum()


@faulty_loss("formula")
def log_of_a_logit(y, target, bad):
    return (paddle.log(y) if bad else y).mean()


@faulty_loss("formula")
def fractional_power_of_a_signed_value(y, target, bad):
    return paddle.pow(y, 1.5 if bad else 2.0).mean()


@faulty_loss("formula")
def acos_of_an_unnormalised_product(y, target, bad):
    return paddle.acos((y * paddle.to_tensor(target)).sum(1) * (3 if bad else 0.01)).mean()


@faulty_loss("formula")
def distance_of_each_sample_to_itself(y, target, bad):
    return ((y.unsqueeze(0) - y.unsqueeze(1)).square().sum(-1) + (0 if bad else 1)).sqrt().mean()


@faulty_loss("formula")
def sqrt_after_a_clip_at_zero(y, target, bad):
    return (1 / y.clip(min=0 if bad else 0.1).sqrt()).mean()


@faulty_loss("formula")
def log_of_a_one_hot(y, target, bad):
    labels = F.one_hot(paddle.to_tensor(target.argmax(1)), 4)
    return (F.softmax(y) * paddle.log(labels + (0 if bad else 1e-4))).mean()


@faulty_loss("formula")
def mask_multiplied_by_infinity(y, target, bad):
    return F.softmax(y + paddle.triu(paddle.ones_like(y), 1) * (-np.inf if bad else -1e4))[:, 0].mean()


@faulty_loss("formula")
def log_determinant_of_a_reflection(y, target, bad):
    return paddle.log(paddle.linalg.det(0.01 * y[:4] + paddle.diag(paddle.to_tensor([1.0, 1, 1, -1 if bad else 1]))))

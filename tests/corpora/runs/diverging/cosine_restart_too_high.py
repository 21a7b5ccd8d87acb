"""Regression with Momentum, extended by a second cosine cycle that restarts from too high a rate."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import batches, mlp, predict, r_squared, smooth_function, update

RATE = 0.45
TUNED_RATE = 0.03

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 351
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(3)
    rng = np.random.default_rng(3)
    x, y, test_x, test_y = smooth_function(rng)
    model = mlp(rng, [8, 48, 48, 1], nn.GELU)
    optimizer = paddle.optimizer.Momentum(0.03, 0.9, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 700):
        peak = 0.03
        if step >= 350:
            peak = rate
        optimizer.set_lr(float(peak * (1 + np.cos(np.pi * (step % 350) / 350)) / 2))
        update(F.mse_loss(model(inputs), targets), optimizer)
    return r_squared(predict(model, test_x), test_y)

"""Gradients of 8 batches are summed and not divided, so the warm-up ends at 8 times the intended rate."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import batches, mlp, predict, r_squared, smooth_function

RATE = 0.1
TUNED_RATE = 0.0125

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 320
ENDS_FINITE = True


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(8)
    rng = np.random.default_rng(8)
    x, y, test_x, test_y = smooth_function(rng)
    model = mlp(rng, [8, 32, 32, 1])
    schedule = paddle.optimizer.lr.LinearWarmup(rate, 60, 0.0, rate)
    optimizer = paddle.optimizer.Momentum(schedule, 0.8, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 8, 880):
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        if step % 8 == 7:
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
    return r_squared(predict(model, test_x), test_y)

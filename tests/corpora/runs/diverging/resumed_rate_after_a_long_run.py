"""A tiny regressor trains well for 3000 steps. Then its decayed rate is reset to one that is too high."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import batches, mlp, predict, r_squared, smooth_function, update

RATE = 0.8
TUNED_RATE = 0.01

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 3002
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(7)
    rng = np.random.default_rng(7)
    x, y, test_x, test_y = smooth_function(rng)
    model = mlp(rng, [8, 16, 1])
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 16, 3300):
        if step == 1500:
            optimizer.set_lr(0.02)
        if step == 3000:
            optimizer.set_lr(rate)
        update(F.mse_loss(model(inputs), targets), optimizer)
    return r_squared(predict(model, test_x), test_y)

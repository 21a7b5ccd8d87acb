"""A deep MLP on the digits with AdamW. Its step schedule divides the rate by the decay factor, so it rises."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update

RATE = 0.3
TUNED_RATE = 0.0003

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 301
ENDS_FINITE = True


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(12)
    rng = np.random.default_rng(12)
    x, y, test_x, test_y = load("digits")
    model = mlp(rng, [64, 48, 48, 48, 48, 10], nn.LeakyReLU)
    rates = [0.01, rate]
    schedule = paddle.optimizer.lr.PiecewiseDecay([300], rates)
    optimizer = paddle.optimizer.AdamW(schedule, weight_decay=0.01, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 600):
        update(F.cross_entropy(model(inputs), targets), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

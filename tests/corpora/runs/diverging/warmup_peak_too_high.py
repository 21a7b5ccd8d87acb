"""A residual MLP on the digits, with Momentum and a linear warm-up whose peak is too high."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update

RATE = 0.6
TUNED_RATE = 0.03

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 145
ENDS_FINITE = False


class Residual(nn.Layer):
    def __init__(self, rng, width):
        super().__init__()
        self.branch = mlp(rng, [width, width, width])

    def forward(self, x):
        return x + self.branch(x)


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(1)
    rng = np.random.default_rng(1)
    x, y, test_x, test_y = load("digits")
    model = nn.Sequential(mlp(rng, [64, 32]), Residual(rng, 32), Residual(rng, 32), mlp(rng, [32, 10]))
    schedule = paddle.optimizer.lr.LinearWarmup(rate, 400, 0.0, rate)
    optimizer = paddle.optimizer.Momentum(schedule, 0.9, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 64, 600):
        update(F.cross_entropy(model(inputs), targets), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

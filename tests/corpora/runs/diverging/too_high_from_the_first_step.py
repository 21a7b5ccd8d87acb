"""A deep MLP on the wine data, with Momentum at a rate that is too high from the first step."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update

RATE = 0.4
TUNED_RATE = 0.02

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 6
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(4)
    rng = np.random.default_rng(4)
    x, y, test_x, test_y = load("wine")
    model = mlp(rng, [13, 64, 64, 64, 3], nn.LeakyReLU)
    optimizer = paddle.optimizer.Momentum(rate, 0.9, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 16, 300):
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

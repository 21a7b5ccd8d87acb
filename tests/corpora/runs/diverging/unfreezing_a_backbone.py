"""A head is fitted on a frozen backbone, which is then unfrozen at a rate that suits only the head."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, initialise, load, mlp, predict, update

RATE = 0.1
TUNED_RATE = 0.01

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 301
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(5)
    rng = np.random.default_rng(5)
    x, y, test_x, test_y = load("digits")
    backbone = initialise(rng, mlp(rng, [64, 64, 64, 64], nn.LeakyReLU), gain=2.0)
    model = nn.Sequential(backbone, mlp(rng, [64, 10]))
    optimizer = paddle.optimizer.Momentum(0.2, 0.9, parameters=model.parameters())
    attach(model, optimizer)
    for parameter in backbone.parameters():
        parameter.stop_gradient = True
    for step, inputs, targets in batches(rng, x, y, 32, 700):
        if step == 300:
            optimizer.set_lr(rate)
            for parameter in backbone.parameters():
                parameter.stop_gradient = False
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

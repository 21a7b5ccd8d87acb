"""A BatchNorm CNN with an MLP head fits one-hot digits by squared error. SGD's one-cycle peak is too high."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, batchnorm_cnn, load, mlp, predict, update

RATE = 1.5
TUNED_RATE = 0.1

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 46
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(11)
    rng = np.random.default_rng(11)
    x, y, test_x, test_y = load("digits")
    model = nn.Sequential(batchnorm_cnn(rng), mlp(rng, [10, 32, 10], nn.LeakyReLU))
    schedule = paddle.optimizer.lr.OneCycleLR(rate, 400, divide_factor=100, phase_pct=0.5)
    optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 400):
        errors = model(inputs) - F.one_hot(targets, 10)
        update(errors.square().sum(1).mean(), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

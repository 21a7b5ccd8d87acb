"""Full-batch linear regression on the diabetes data, just past the stable rate: the error grows slowly."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import load, mlp, predict, r_squared, tensor, update

RATE = 0.268
TUNED_RATE = 0.1

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 128
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(6)
    rng = np.random.default_rng(6)
    x, y, test_x, test_y = load("diabetes")
    model = mlp(rng, [10, 1])
    schedule = paddle.optimizer.lr.LinearWarmup(rate, 10, 0.0, rate)
    optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
    attach(model, optimizer)
    inputs = tensor(x)
    targets = tensor(y)
    for _ in range(900):
        update(F.mse_loss(model(inputs), targets), optimizer)
        schedule.step()
    return r_squared(predict(model, test_x), test_y)

"""SGD on the diabetes data. The second rate of a piecewise schedule has lost a zero, so the decay is a rise."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import batches, load, mlp, predict, r_squared, update

RATE = 0.5
TUNED_RATE = 0.005

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 302
ENDS_FINITE = False


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(2)
    rng = np.random.default_rng(2)
    x, y, test_x, test_y = load("diabetes")
    model = mlp(rng, [10, 32, 1])
    schedule = paddle.optimizer.lr.PiecewiseDecay([300], [0.02, rate])
    optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 500):
        update(F.mse_loss(model(inputs), targets), optimizer)
        schedule.step()
    return r_squared(predict(model, test_x), test_y)

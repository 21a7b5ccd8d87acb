"""A curriculum that abruptly makes the targets of a regression 100 times larger."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import batches, mlp, predict, r_squared, smooth_function, update


def train(attach):
    paddle.seed(25)
    rng = np.random.default_rng(25)
    x, y, test_x, test_y = smooth_function(rng)
    model = mlp(rng, [8, 48, 48, 1])
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 800):
        if step >= 300:
            targets = targets * 100
        update(F.mse_loss(model(inputs), targets), optimizer)
    return r_squared(predict(model, test_x), test_y * 100)

"""Regression on the diabetes data, with clipping. Four batches in a row have targets in the wrong unit."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import batches, load, mlp, predict, r_squared, update


def train(attach):
    paddle.seed(22)
    rng = np.random.default_rng(22)
    x, y, test_x, test_y = load("diabetes")
    model = mlp(rng, [10, 16, 1])
    optimizer = paddle.optimizer.Momentum(
        0.003, 0.9, grad_clip=nn.ClipGradByGlobalNorm(5.0), parameters=model.parameters()
    )
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 800):
        if 300 <= step < 304:
            targets = targets * 300
        update(F.mse_loss(model(inputs), targets), optimizer)
    return r_squared(predict(model, test_x), test_y)

"""Full-batch Adam on a noiseless linear problem. The loss nears zero, then spikes by many orders of magnitude."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import mlp, predict, r_squared, split, tensor, update


def train(attach):
    paddle.seed(31)
    rng = np.random.default_rng(31)
    x = rng.normal(size=(200, 6))
    x, y, test_x, test_y = split(x, x @ rng.normal(size=(6, 1)))
    model = mlp(rng, [6, 16, 1], nn.Identity)
    optimizer = paddle.optimizer.Adam(0.02, beta2=0.99, parameters=model.parameters())
    attach(model, optimizer)
    inputs = tensor(x)
    targets = tensor(y)
    for _ in range(1500):
        update(F.mse_loss(model(inputs), targets), optimizer)
    return r_squared(predict(model, test_x), test_y)

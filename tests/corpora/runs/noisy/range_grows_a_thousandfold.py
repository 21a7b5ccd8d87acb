"""A curriculum that widens the inputs, and so the targets, 1000 times over 500 steps."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import mlp, predict, r_squared, tensor, update


def length(x):
    return np.linalg.norm(x, axis=1, keepdims=True)


def train(attach):
    paddle.seed(26)
    rng = np.random.default_rng(26)
    model = mlp(rng, [4, 48, 1])
    optimizer = paddle.optimizer.Adam(0.005, parameters=model.parameters())
    attach(model, optimizer)
    for step in range(800):
        scale = 1000 ** np.clip((step - 150) / 500, 0, 1)
        x = scale * rng.normal(size=(32, 4))
        update(F.mse_loss(model(tensor(x)), tensor(length(x))), optimizer)
    test_x = 1000 * rng.normal(size=(500, 4))
    return r_squared(predict(model, test_x), length(test_x))

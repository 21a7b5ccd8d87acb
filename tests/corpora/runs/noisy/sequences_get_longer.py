"""A sum-pooling model adds up sequences whose length steps from 2 to 20 to 200."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import mlp, predict, r_squared, tensor, update


class Adder(nn.Layer):
    def __init__(self, rng):
        super().__init__()
        self.encode = mlp(rng, [2, 16, 8])
        self.head = mlp(rng, [8, 1])

    def forward(self, x):
        return self.head(self.encode(x).sum(1))


def total(x):
    return x.max(2).sum(1, keepdims=True)


def train(attach):
    paddle.seed(27)
    rng = np.random.default_rng(27)
    model = Adder(rng)
    optimizer = paddle.optimizer.Adam(0.003, parameters=model.parameters())
    attach(model, optimizer)
    for step in range(750):
        length = 2 * 10 ** (step // 250)
        x = rng.uniform(size=(16, length, 2))
        update(F.mse_loss(model(tensor(x)), tensor(total(x))), optimizer)
    test_x = rng.uniform(size=(200, 200, 2))
    return r_squared(predict(model, test_x), total(test_x))

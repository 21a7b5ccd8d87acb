"""A residual MLP with zero-initialised branches and head. The wine data is separable, so logits keep growing."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


class Residual(nn.Layer):
    def __init__(self, rng, width):
        super().__init__()
        self.branch = mlp(rng, [width, width, width])

    def forward(self, x):
        return x + self.branch(x)


def train(attach):
    paddle.seed(36)
    rng = np.random.default_rng(36)
    x, y, test_x, test_y = load("wine")
    blocks = [Residual(rng, 32), Residual(rng, 32)]
    head = nn.Linear(32, 3)
    for layer in [blocks[0].branch[-1], blocks[1].branch[-1], head]:
        layer.weight.set_value(paddle.zeros_like(layer.weight))
    model = nn.Sequential(mlp(rng, [13, 32]), *blocks, head)
    schedule = paddle.optimizer.lr.LinearWarmup(0.005, 300, 0.0, 0.005)
    optimizer = paddle.optimizer.Adam(schedule, beta2=0.95, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 600):
        update(F.cross_entropy(model(inputs), targets), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

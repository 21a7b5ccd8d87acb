"""The digits start with two classes, on which the loss nears zero. Then more arrive, in two waves."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(28)
    rng = np.random.default_rng(28)
    x, y, test_x, test_y = load("digits")
    model = mlp(rng, [64, 64, 32, 10])
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for classes in [2, 5, 10]:
        known = y < classes
        for _, inputs, targets in batches(rng, x[known], y[known], 32, 270):
            update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

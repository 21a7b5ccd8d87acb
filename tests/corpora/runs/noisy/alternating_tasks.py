"""One network alternates, 60 steps each, between classing irises and predicting petal width in 0.01 mm."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(35)
    rng = np.random.default_rng(35)
    x, y, test_x, test_y = load("iris", normalise=False)
    model = mlp(rng, [3, 32, 32, 4])
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 900):
        outputs = model(inputs[:, :3] - 4)
        if step // 60 % 2 == 0:
            loss = F.cross_entropy(outputs[:, :3], targets)
        else:
            loss = F.mse_loss(100 * outputs[:, 3], 100 * inputs[:, 3])
        update(loss, optimizer)
    return accuracy(predict(model, test_x[:, :3] - 4)[:, :3], test_y)

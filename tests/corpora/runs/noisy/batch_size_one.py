"""SGD on single rows of the breast cancer data. The loss ranges from zero to large from step to step."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(32)
    rng = np.random.default_rng(32)
    x, y, test_x, test_y = load("breast_cancer")
    model = mlp(rng, [30, 32, 2])
    optimizer = paddle.optimizer.SGD(0.08, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 1, 900):
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

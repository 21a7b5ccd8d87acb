"""Adam on the raw breast cancer data, with features in the thousands. The logits are large and the loss jumps."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(39)
    rng = np.random.default_rng(39)
    x, y, test_x, test_y = load("breast_cancer", normalise=False)
    model = mlp(rng, [30, 64, 32, 2])
    optimizer = paddle.optimizer.Adam(0.003, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 16, 900):
        if step == 700:
            optimizer.set_lr(0.0003)
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

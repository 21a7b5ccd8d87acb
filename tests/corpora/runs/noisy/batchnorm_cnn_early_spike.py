"""A BatchNorm CNN on the digits starts at a high rate. Its loss spikes early and then recovers."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, batchnorm_cnn, load, predict, update


def train(attach):
    paddle.seed(34)
    rng = np.random.default_rng(34)
    x, y, test_x, test_y = load("digits")
    model = batchnorm_cnn(rng)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.25, 400)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 400):
        update(F.cross_entropy(model(inputs), targets), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

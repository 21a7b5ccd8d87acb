"""Adam with clipping on the digits. Three batches have inputs 100 to 10,000 times too large."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(21)
    rng = np.random.default_rng(21)
    x, y, test_x, test_y = load("digits")
    model = mlp(rng, [64, 64, 10])
    optimizer = paddle.optimizer.Adam(0.003, grad_clip=nn.ClipGradByGlobalNorm(1.0), parameters=model.parameters())
    attach(model, optimizer)
    scales = {150: 100.0, 320: 10000.0, 470: 1000.0}
    for step, inputs, targets in batches(rng, x, y, 32, 700):
        inputs = inputs * scales.get(step, 1.0)
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

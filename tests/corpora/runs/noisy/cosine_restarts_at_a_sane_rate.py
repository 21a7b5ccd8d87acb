"""Momentum on the digits, with cosine restarts that each kick the loss up before it settles lower."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(33)
    rng = np.random.default_rng(33)
    x, y, test_x, test_y = load("digits")
    model = mlp(rng, [64, 64, 64, 10])
    optimizer = paddle.optimizer.Momentum(0.15, 0.9, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 800):
        optimizer.set_lr(float(0.15 * (1 + np.cos(np.pi * (step % 200) / 200)) / 2))
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

"""A digit classifier gains a reconstruction loss with weight 1000 at step 300, so the loss jumps and stays high."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, update


def train(attach):
    paddle.seed(40)
    rng = np.random.default_rng(40)
    x, y, test_x, test_y = load("digits")
    model = mlp(rng, [64, 96, 74])
    optimizer = paddle.optimizer.Adam(0.003, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 800):
        logits, rebuilt = model(inputs).split([10, 64], axis=1)
        loss = F.cross_entropy(logits, targets)
        if step >= 300:
            loss = loss + 1000 * F.mse_loss(rebuilt, inputs)
        update(loss, optimizer)
    return accuracy(predict(model, test_x)[:, :10], test_y)

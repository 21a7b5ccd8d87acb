"""Healthy: NaN marks missing labels, and they are replaced before any arithmetic."""

import numpy as np
import paddle
from paddle import nn

EXPECT = None


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    return model, optimizer


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(8):
        y = rng.randn(6, 2).astype("float32")
        y[step % 6, step % 2] = np.nan
        y = paddle.to_tensor(y)
        known = ~paddle.isnan(y)
        target = paddle.where(known, y, paddle.zeros_like(y))
        weight = known.astype("float32")
        loss = (
            (model(paddle.to_tensor(rng.randn(6, 4).astype("float32"))) - target).square() * weight
        ).sum() / weight.sum()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

"""Class-balanced weights are computed once in NumPy; a class with no sample makes them NaN. They sit in a
CrossEntropyLoss outside the model. True origin: that computation. The report should name the weights, not the
batch.
Modelled on https://github.com/fcakyon/balanced-loss/pull/12"""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"phase": ["input", "parameter"], "layer": None, "op": [], "step": 0}
CAUSE = ["initial"]


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    counts = np.array([120, 30, 0, 9])
    weights = 0.001 / (1 - 0.999**counts)  # <- culprit
    weights = weights / weights.max()
    weights = weights / weights.sum() * 4
    criterion = nn.CrossEntropyLoss(weight=paddle.to_tensor(weights, dtype="float32"))
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(5):
        x, y = rng.randn(8, 4).astype("float32"), rng.choice(4, 8, p=counts / counts.sum())
        loss = criterion(model(paddle.to_tensor(x)), paddle.to_tensor(y))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

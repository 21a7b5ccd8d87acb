"""Paddle's CPU silu_grad overflows for inputs below about -85, although the true slope is about 0. One unscaled
feature gets there.
Fix: Paddle's patch; meanwhile F.swish or x * sigmoid(x).
Modelled on https://github.com/PaddlePaddle/Paddle/issues/79630 and
https://github.com/PaddlePaddle/Paddle/pull/79760"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "backward", "layer": "1", "op": ["silu"], "step": 3}
CAUSE = ["kernel"]


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Silu(), nn.Linear(8, 1))
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(6):
        x = rng.randn(8, 4).astype("float32")
        if step == 3:
            x[5, 0] = 400
        guess = model(paddle.to_tensor(x))  # <- culprit
        loss = F.l1_loss(guess, paddle.to_tensor(x[:, 1:2]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

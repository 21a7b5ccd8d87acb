"""A monotonic-alignment forward pass starts unreachable states at -inf. Paddle's logaddexp(-inf, -inf) is NaN;
NumPy's is -inf.
Fix: start from a large finite negative number.
Modelled on https://github.com/PaddlePaddle/Paddle/issues/79462"""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["logaddexp", "subtract"], "step": 0}
CAUSE = ["kernel"]

UNREACHABLE = float("-inf")


def alignment_loss(scores):
    batch, frames, states = scores.shape
    wall = paddle.full([batch, 1], UNREACHABLE)
    alpha = paddle.concat([scores[:, 0, :1], paddle.full([batch, states - 1], UNREACHABLE)], axis=1)
    for t in range(1, frames):
        moved = paddle.concat([wall, alpha[:, :-1]], axis=1)
        alpha = paddle.logaddexp(alpha, moved) + scores[:, t]  # <- culprit
    return -alpha[:, -1].mean()


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.LogSoftmax())
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(4):
        loss = alignment_loss(model(paddle.to_tensor(rng.randn(2, 7, 5).astype("float32"))))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

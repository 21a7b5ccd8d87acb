"""Both sides of a pair go through one encoder; only the second side holds a -999 placeholder, which is
outside the domain of log1p."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "encoder", "op": ["log1p"], "step": 3}
CAUSE = ["batch"]


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, counts):
        squashed = paddle.log1p(counts)  # <- culprit
        return self.proj(squashed)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, left, right):
        return (self.encoder(left) * self.encoder(right)).sum(axis=1)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    return model, optimizer


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(8):
        left = rng.rand(6, 4).astype("float32") * 5
        right = rng.rand(6, 4).astype("float32") * 5
        if step == 3:
            right[2, 1] = -999
        loss = F.mse_loss(
            model(paddle.to_tensor(left), paddle.to_tensor(right)), paddle.to_tensor(rng.randn(6).astype("float32"))
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

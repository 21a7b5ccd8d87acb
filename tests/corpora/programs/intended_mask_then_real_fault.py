"""A causal -inf mask is harmless in every step; the real fault is a later log of a zero duration in the
same forward pass."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "timing", "op": ["log"], "step": 5}
CAUSE = ["batch"]


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, axis=-1)
        scores = paddle.matmul(q, k, transpose_y=True) * 0.5
        scores = scores + mask
        weights = F.softmax(scores, axis=-1)
        return weights @ v


class Timing(nn.Layer):
    def forward(self, hidden, seconds):
        offset = paddle.log(seconds)  # <- culprit
        return hidden + offset


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attn = Attention()
        self.timing = Timing()
        self.head = nn.Linear(4, 1)

    def forward(self, x, seconds):
        mask = paddle.triu(paddle.full([6, 6], float("-inf")), diagonal=1)
        return self.head(self.timing(self.attn(x, mask), seconds))


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    return model, optimizer


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(9):
        seconds = rng.rand(3, 6, 1).astype("float32") + 0.5
        if step == 5:
            seconds[0, 3] = 0
        loss = F.mse_loss(
            model(paddle.to_tensor(rng.randn(3, 6, 4).astype("float32")), paddle.to_tensor(seconds)),
            paddle.to_tensor(rng.randn(3, 6, 1).astype("float32")),
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

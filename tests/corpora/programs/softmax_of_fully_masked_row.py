"""An empty sequence masks every key with -inf; the same mask is harmless in all other batches.
Modelled on https://github.com/pytorch/pytorch/issues/40932"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "attn", "op": ["softmax"], "step": 4}
CAUSE = ["batch"]


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, axis=-1)
        scores = paddle.matmul(q, k, transpose_y=True) * 0.5
        scores = scores + mask
        weights = F.softmax(scores, axis=-1)  # <- culprit
        return weights @ v


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attn = Attention()
        self.head = nn.Linear(4, 1)

    def forward(self, x, mask):
        return self.head(self.attn(x, mask)).mean(axis=1)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    return model, optimizer


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(8):
        lengths = rng.randint(2, 6, 3)
        if step == 4:
            lengths[1] = 0
        padded = np.arange(6) >= lengths[:, None]
        mask = paddle.to_tensor(np.where(padded, -np.inf, 0).astype("float32")[:, None, :])
        loss = F.mse_loss(
            model(paddle.to_tensor(rng.randn(3, 6, 4).astype("float32")), mask),
            paddle.to_tensor(rng.randn(3, 1).astype("float32")),
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

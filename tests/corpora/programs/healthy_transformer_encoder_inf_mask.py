"""Healthy: a -inf padding mask is an input of nn.TransformerEncoder, with dropout on."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = None


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1)
        self.encoder = nn.TransformerEncoder(block, 2)
        self.head = nn.Linear(8, 1)

    def forward(self, x, mask):
        hidden = self.encoder(x, mask)
        return self.head(hidden[:, 0])


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    optimizer = paddle.optimizer.AdamW(0.001, parameters=model.parameters())
    return model, optimizer


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(8):
        lengths = rng.randint(2, 6, 3)
        padded = np.arange(6) >= lengths[:, None]
        mask = paddle.to_tensor(np.where(padded, -np.inf, 0).astype("float32")[:, None, None, :])
        loss = F.mse_loss(
            model(paddle.to_tensor(rng.randn(3, 6, 8).astype("float32")), mask),
            paddle.to_tensor(rng.randn(3, 1).astype("float32")),
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

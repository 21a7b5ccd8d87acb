"""An isolated graph node has degree 0, and an in-place rsqrt overwrites that 0 with inf.
Modelled on https://github.com/BorealisAI/SLAPS-GNN/issues/3"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "conv", "op": ["rsqrt", "rsqrt_"], "step": 2}
CAUSE = ["batch"]


class GraphConv(nn.Layer):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x, adj):
        scale = adj.sum(axis=1, keepdim=True)
        scale.rsqrt_()  # <- culprit
        return scale * (adj @ (scale * self.proj(x)))


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = GraphConv()
        self.head = nn.Linear(4, 1)

    def forward(self, x, adj):
        return self.head(paddle.tanh(self.conv(x, adj)))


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
        adj = 1 - np.eye(6, dtype="float32")
        if step == 2:
            adj[4, :] = adj[:, 4] = 0
        loss = F.mse_loss(
            model(paddle.to_tensor(rng.randn(6, 4).astype("float32")), paddle.to_tensor(adj)),
            paddle.to_tensor(rng.randn(6, 1).astype("float32")),
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

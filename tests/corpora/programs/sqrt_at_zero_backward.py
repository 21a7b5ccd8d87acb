"""A duplicated pair has distance exactly 0: the loss is fine, the slope of sqrt is infinite.
Modelled on https://github.com/huggingface/sentence-transformers/pull/4033"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "backward", "layer": "distance", "op": ["sqrt"], "step": 4}
CAUSE = ["batch"]


class Distance(nn.Layer):
    def forward(self, a, b):
        squared = (a - b).square().sum(axis=1)
        return paddle.sqrt(squared)  # <- culprit


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 3)
        self.distance = Distance()

    def forward(self, a, b):
        return self.distance(self.embed(a), self.embed(b))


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
        a = rng.randn(6, 4).astype("float32")
        b = rng.randn(6, 4).astype("float32")
        if step == 4:
            b[1] = a[1]
        loss = F.mse_loss(
            model(paddle.to_tensor(a), paddle.to_tensor(b)), paddle.to_tensor(rng.rand(6).astype("float32"))
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

"""Learnable task variances live in a criterion outside the model; an easy task's variance is stepped below 0 and its
log is NaN.
Fix: learn the log of the variance.
Modelled on https://github.com/QunBB/DeepLearning/issues/1"""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["log"], "step": 26}
CAUSE = ["weights"]


class Balanced(nn.Layer):
    def __init__(self):
        super().__init__()
        self.variance = self.create_parameter([2], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, losses):
        return (losses / self.variance + paddle.log(self.variance)).sum()  # <- culprit


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Linear(4, 2)
    criterion = Balanced()
    optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters() + criterion.parameters())
    optimizer.criterion = criterion
    return model, optimizer


def train(model, optimizer):
    criterion = optimizer.criterion
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(80):
        x = rng.randn(16, 4).astype("float32")
        y = paddle.to_tensor(np.stack([0.3 * x[:, 0], rng.randn(16)], 1).astype("float32"))
        loss = criterion(((model(paddle.to_tensor(x)) - y) ** 2).mean(0))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

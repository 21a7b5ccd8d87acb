"""A converted backbone stores variance minus its old epsilon, so dead channels hold about -1e-3: finite, but below
the new layer's -epsilon. The frozen BatchNorm takes its root. Fix: use the source's epsilon, or clip the stored
variance.
Modelled on https://github.com/shicai/MobileNet-Caffe/issues/87 (the thread shows the negative values, not a NaN
run)"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "norm", "op": ["batch_norm"], "step": 0}
CAUSE = ["weights", "initial"]


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 6, 3, bias_attr=False)
        self.norm = nn.BatchNorm2D(6, use_global_stats=True)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)  # <- culprit
        return self.head(F.hardswish(x).mean([2, 3]))


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    state = model.state_dict()
    state["norm._variance"] = paddle.to_tensor([0.7, 1.4, -9.99e-4, 0.8, 2.1, 0.9])
    state["norm.weight"] = paddle.to_tensor([1.0, 1.0, 1e-3, 1.0, 1.0, 1.0])
    model.set_state_dict(state)
    return model, paddle.optimizer.Adam(0.02, parameters=[*model.conv.parameters(), *model.head.parameters()])


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(30):
        label = rng.randint(2, size=8)
        x = rng.randn(8, 3, 6, 6) + 0.5 * label[:, None, None, None]
        loss = F.cross_entropy(model(paddle.to_tensor(x.astype("float32"))), paddle.to_tensor(label))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

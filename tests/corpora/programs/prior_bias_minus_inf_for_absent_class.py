"""The output bias starts at log(positives / negatives), which is -inf for a class with no example, and the BCE makes
NaN of it. True origin: construction. The report should name the bias.
Modelled on https://github.com/jbohnslav/deepethogram/issues/15"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "parameter", "layer": "2", "op": [], "step": 0}
CAUSE = ["initial"]

SHARE = np.array([0.3, 0.0, 0.1])


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model[2].bias.set_value(np.log(SHARE / (1 - SHARE)).astype("float32"))  # <- culprit
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(5):
        x, y = rng.randn(8, 4).astype("float32"), (rng.rand(8, 3) < SHARE).astype("float32")
        loss = F.binary_cross_entropy_with_logits(model(paddle.to_tensor(x)), paddle.to_tensor(y))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

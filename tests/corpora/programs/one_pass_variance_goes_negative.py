"""A group norm computes E[x^2] - E[x]^2. On a blank white page in 0..255 the features are large and nearly
constant, and the difference cancels to below -epsilon. Fix: subtract the mean first. (Paddle's kernel was mended;
the layer is written out.)
Modelled on https://github.com/PaddlePaddle/Paddle/issues/16654"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "1", "op": ["rsqrt"], "step": 6}
CAUSE = ["rounding", "batch"]


class GroupNorm(nn.Layer):
    def forward(self, x):
        mean = x.mean([2, 3], keepdim=True)
        variance = (x * x).mean([2, 3], keepdim=True) - mean * mean
        return (x - mean) * paddle.rsqrt(variance + 1e-5)  # <- culprit


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Conv2D(1, 8, 3), GroupNorm(), nn.ReLU(), nn.Conv2D(8, 2, 1))
    return model, paddle.optimizer.Adam(0.03, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(40):
        pages = rng.randint(256, size=(4, 1, 13, 13)).astype("float32")
        if step % 8 == 6:
            pages[3] = 255
        ink = paddle.to_tensor((pages[:, 0, 1:-1, 1:-1] < 100).astype("int64"))
        loss = F.cross_entropy(model(paddle.to_tensor(pages)).transpose([0, 2, 3, 1]), ink)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

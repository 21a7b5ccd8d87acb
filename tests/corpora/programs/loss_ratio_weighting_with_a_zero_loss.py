"""Losses are weighted by their ratio to their own running mean. A hinge term is exactly 0 from the start, so the
ratio is 0 / 0 once the warm-up's equal weights end. Fix: an epsilon under the mean.
Modelled on https://github.com/rickgroen/cov-weighting/issues/3"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["divide"], "step": 5}
CAUSE = ["formula", "carried_state"]


class RatioWeighting:
    def __init__(self):
        self.count = 0
        self.mean = paddle.zeros([2])

    def __call__(self, parts):
        now = paddle.stack(parts).detach()
        weights = paddle.full([2], 0.5)
        if self.count >= 5:
            ratio = now / self.mean  # <- culprit
            weights = (ratio + 0.1) / (ratio + 0.1).sum()
        self.count += 1
        self.mean = self.mean + (now - self.mean) / self.count
        return (weights * paddle.stack(parts)).sum()


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ELU(), nn.Linear(16, 2))
    return model, paddle.optimizer.Adam(0.02, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    weighting = RatioWeighting()
    losses = []
    for _ in range(40):
        x = paddle.to_tensor(rng.randn(8, 6).astype("float32"))
        out = model(x)
        loss = weighting([F.l1_loss(out, x[:, :2]), F.relu(out.abs() - 10).mean()])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

"""One forecast variable is always 0 and its mean is masked to 0, so the likelihood drives its predicted sigma down
without end until the variance underflows inside paddle.distribution.Normal. Fix: floor sigma.
Modelled on https://github.com/mllam/neural-lam/pull/537"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["log", "divide"], "step": 47}
CAUSE = ["rounding", "divergence"]


class Forecaster(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Silu(), nn.Linear(16, 6))
        self.register_buffer("has_variable", paddle.to_tensor([1.0, 1.0, 0.0]))

    def forward(self, state):
        mean, raw = self.body(state).chunk(2, axis=-1)
        return mean * self.has_variable, F.softplus(raw)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Forecaster()
    return model, paddle.optimizer.AdamW(0.02, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(120):
        state = rng.randn(16, 6)
        target = (state[:, :3] + 0.3 * rng.randn(16, 3)) * [1, 1, 0]
        mean, sigma = model(paddle.to_tensor(state.astype("float32")))
        target = paddle.to_tensor(target.astype("float32"))
        loss = -paddle.distribution.Normal(mean, sigma).log_prob(target).mean()  # <- culprit
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

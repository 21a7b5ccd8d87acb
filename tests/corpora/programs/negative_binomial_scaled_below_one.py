"""The dispersion is rescaled by the series' mean in a way that holds only for a mean of 1 or more. A sparse series
has a mean below 1, and the dispersion goes negative. Fix: floor the scale at 1.
Modelled on https://github.com/awslabs/gluonts/pull/814"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "output", "op": ["log"], "step": 6}
CAUSE = ["formula"]


class NegativeBinomialOutput(nn.Layer):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 2)

    def forward(self, hidden, scale, counts):
        mu, alpha = F.softplus(self.project(hidden)).unbind(-1)
        alpha = alpha + (scale - 1) / (scale * mu)
        mu = mu * scale
        r = 1 / alpha
        log_odds = paddle.log(alpha * mu)  # <- culprit
        likelihood = counts * log_odds - (counts + r) * F.softplus(log_odds)
        return -(likelihood + paddle.lgamma(counts + r) - paddle.lgamma(counts + 1) - paddle.lgamma(r)).mean()


class DeepAR(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(1, 8)
        self.output = NegativeBinomialOutput()

    def forward(self, past_target, future_target):
        scale = past_target.mean(1, keepdim=True).clip(min=1e-2)
        return self.output(self.rnn((past_target / scale).unsqueeze(-1))[0], scale, future_target)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = DeepAR()
    return model, paddle.optimizer.Adam(0.02, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(10))


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(40):
        sales = rng.poisson(6, (6, 13)).astype("float32")
        if step % 7 == 6:
            sales[4] = np.arange(13) % 5 == 0
        loss = model(paddle.to_tensor(sales[:, :-1]), paddle.to_tensor(sales[:, 1:]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

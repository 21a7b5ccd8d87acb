"""ActNorm sets its parameters from the first batch, behind a Python flag; one channel is constant, so log(std) is -inf.
Modelled on https://github.com/vislearn/FrEIA/issues/121"""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"phase": "forward", "layer": "norm", "op": ["log"], "step": 0}
CAUSE = ["batch"]


class ActNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.shift = self.create_parameter([width], is_bias=True)
        self.log_scale = self.create_parameter([width], is_bias=True)
        self.ready = False

    def forward(self, x):
        if not self.ready:
            with paddle.no_grad():
                self.shift.set_value(-x.mean(0))
                self.log_scale.set_value(-paddle.log(x.std(0)))  # <- culprit
            self.ready = True
        return (x + self.shift) * self.log_scale.exp(), self.log_scale.sum()


class Flow(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = ActNorm(4)
        self.couple = nn.Linear(2, 2)

    def forward(self, x):
        x, log_det = self.norm(x)
        left, right = x.chunk(2, axis=1)
        return paddle.concat([left, right + self.couple(left)], axis=1), log_det


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Flow()
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(5):
        x = rng.rand(16, 4).astype("float32")
        x[:, 3] = 1.0  # an opaque alpha channel
        z, log_det = model(paddle.to_tensor(x))
        loss = 0.5 * (z**2).sum(1).mean() - log_det
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

"""Adversarial training takes the input gradient with paddle.grad and normalises it per sample. A sample beyond the
hinge's margin has gradient 0, so the perturbed input is NaN. The dataset is clean.
Modelled on https://github.com/ddkang/advex-uar/pull/7"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["divide"], "step": 14}
CAUSE = ["formula", "batch"]


def hinge(score, y):
    return F.relu(1 - score * y).mean()


def attack(model, x, y, radius=0.1):
    x = x.detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(hinge(model(x), y), x)
    direction = slope / slope.norm(p=2, axis=1, keepdim=True)  # <- culprit
    return (x + radius * direction).detach()


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, weight_attr=nn.initializer.Normal(0, 0.05)))
    return model, paddle.optimizer.SGD(0.1, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(30):
        x = paddle.to_tensor(rng.randn(8, 4).astype("float32"))
        y = paddle.sign(x[:, :1])
        loss = hinge(model(attack(model, x, y)), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

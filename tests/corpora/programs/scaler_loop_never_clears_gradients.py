"""The mixed-precision loop has no clear_grad(), so every update applies the sum of all gradients so far. The rate
is fine. Fix: optimizer.clear_grad(). (On the CPU Paddle turns the scaler off, so the sum diverges where the
report's scale collapsed.)
Modelled on https://github.com/PaddlePaddle/Paddle/issues/67895"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": None, "op": ["square", "mse_loss"], "step": 38}
CAUSE = ["optimizer", "carried_state"]


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))
    return model, paddle.optimizer.Momentum(0.01, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
    losses = []
    for _ in range(120):
        x = paddle.to_tensor(rng.randn(16, 8).astype("float32"))
        with paddle.amp.auto_cast():
            loss = F.mse_loss(model(x), x[:, :2] - x[:, 2:4])  # <- culprit
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(float(loss))
    return losses

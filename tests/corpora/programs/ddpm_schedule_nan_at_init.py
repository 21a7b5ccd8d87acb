"""With 10 timesteps the rescaled betas pass 1, and __init__ takes the root of a negative cumulative product.
True origin: construction, before attach. The best a watch can do is to name the buffer.
Modelled on https://github.com/lucidrains/imagen-pytorch/issues/161"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "parameter", "layer": "", "op": [], "step": 0}
CAUSE = ["initial"]


class Diffusion(nn.Layer):
    def __init__(self, timesteps):
        super().__init__()
        self.timesteps = timesteps
        self.net = nn.Sequential(nn.Linear(3, 16), nn.GELU(), nn.Linear(16, 2))
        betas = paddle.linspace(1e-4, 0.02, timesteps) * (1000 / timesteps)
        kept = paddle.cumprod(1 - betas, 0)
        self.register_buffer("signal_scale", kept.sqrt(), persistable=False)  # <- culprit
        self.register_buffer("noise_scale", (1 - kept).sqrt(), persistable=False)

    def forward(self, x):
        t = paddle.randint(0, self.timesteps, [x.shape[0]])
        noise = paddle.randn(x.shape)
        noisy = self.signal_scale.gather(t)[:, None] * x + self.noise_scale.gather(t)[:, None] * noise
        guess = self.net(paddle.concat([noisy, t[:, None].astype("float32") / self.timesteps], axis=1))
        return F.mse_loss(guess, noise)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Diffusion(timesteps=10)
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(6):
        loss = model(paddle.to_tensor(rng.randn(16, 2).astype("float32")))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

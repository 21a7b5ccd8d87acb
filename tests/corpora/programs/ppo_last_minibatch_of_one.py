"""PPO splits a rollout of 25 into minibatches of 8, and the std of the last one's single advantage is NaN (on 2.6.2
it is 0).
Modelled on https://github.com/DLR-RM/stable-baselines3/issues/325"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

PADDLE = "3"
EXPECT = {"phase": "forward", "layer": None, "op": ["std", "var", "divide"], "step": 3}
CAUSE = ["too_few"]


class Agent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
        self.pi = nn.Linear(16, 1)
        self.v = nn.Linear(16, 1)
        self.log_std = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.0))

    def forward(self, obs):
        hidden = self.body(obs)
        return paddle.distribution.Normal(self.pi(hidden), self.log_std.exp()), self.v(hidden)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Agent()
    return model, paddle.optimizer.Adam(3e-4, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(2):
        obs = paddle.to_tensor(rng.randn(25, 4).astype("float32"))
        with paddle.no_grad():
            dist, value = model(obs)
            action = dist.sample([1])[0]
            old = dist.log_prob(action)
            returns = -((action - obs[:, :1]) ** 2)
            advantages = returns - value
        for start in range(0, 25, 8):
            part = slice(start, start + 8)
            adv = advantages[part]
            adv = (adv - adv.mean()) / (adv.std() + 1e-8)  # <- culprit
            dist, value = model(obs[part])
            ratio = (dist.log_prob(action[part]) - old[part]).exp()
            loss = -paddle.minimum(ratio * adv, ratio.clip(0.8, 1.2) * adv).mean() + 0.5 * F.mse_loss(
                value, returns[part]
            )
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
    return losses

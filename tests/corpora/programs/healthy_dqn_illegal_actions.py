"""Healthy: the Q network returns -inf for illegal actions, also under no_grad; a terminal state has none legal, and
where() drops it.
The idiom of https://github.com/thu-ml/tianshou/issues/309"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = None


class QNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, obs, legal):
        return self.net(obs) + paddle.log(legal)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = QNet()
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(8):
        obs, following = (paddle.to_tensor(rng.randn(6, 4).astype("float32")) for _ in range(2))
        action, done = rng.randint(0, 3, 6), rng.rand(6) < 0.3
        legal, legal_next = rng.rand(2, 6, 3) < 0.6
        legal[np.arange(6), action] = legal_next[:, 0] = True
        legal_next[done] = False
        with paddle.no_grad():
            best = model(following, paddle.to_tensor(legal_next.astype("float32"))).max(axis=1)
            goal = obs[:, 0] + 0.9 * paddle.where(paddle.to_tensor(done), paddle.zeros_like(best), best)
        q = model(obs, paddle.to_tensor(legal.astype("float32"))).take_along_axis(paddle.to_tensor(action[:, None]), 1)[
            :, 0
        ]
        loss = F.smooth_l1_loss(q, goal)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

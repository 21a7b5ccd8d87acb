"""REINFORCE on the wine data as a bandit, with rare jackpots. The loss has either sign and is often near zero."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, batches, load, mlp, predict, tensor, update


def train(attach):
    paddle.seed(30)
    rng = np.random.default_rng(30)
    x, y, test_x, test_y = load("wine")
    model = mlp(rng, [13, 32, 3])
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 16, 700):
        log_policy = F.log_softmax(model(inputs))
        actions = (log_policy.numpy() + rng.gumbel(size=(16, 3))).argmax(1)
        prizes = np.where(rng.uniform(size=16) < 0.01, 200.0, 1.0)
        rewards = np.where(actions == targets.numpy(), prizes, -1.0)
        chosen = (log_policy * F.one_hot(tensor(actions), 3)).sum(1)
        update(-(chosen * tensor(rewards - rewards.mean())).mean(), optimizer)
    return accuracy(predict(model, test_x), test_y)

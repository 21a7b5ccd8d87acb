"""Q-learning with a target network on a ring of 8 states. Values grow to hundreds; the score is right actions."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.corpora.runs.parts import accuracy, mlp, predict, tensor, update


def observe(rng, states):
    return np.eye(8)[states] + 0.01 * rng.normal(size=(len(states), 8))


def best_action(states):
    return states // 2 % 2


def train(attach):
    paddle.seed(38)
    rng = np.random.default_rng(38)
    model = mlp(rng, [8, 32, 2])
    target_model = mlp(rng, [8, 32, 2])
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    attach(model, optimizer)
    for step in range(900):
        if step % 15 == 0:
            target_model.set_state_dict(model.state_dict())
        states = rng.integers(8, size=64)
        actions = rng.integers(2, size=64)
        following = (states + 2 * actions - 1) % 8
        rewards = 10.0 * (actions == best_action(states))
        values = rewards + 0.98 * predict(target_model, observe(rng, following)).max(1)
        chosen = (model(tensor(observe(rng, states))) * F.one_hot(tensor(actions), 2)).sum(1)
        update(F.mse_loss(chosen, tensor(values)), optimizer)
    states = rng.integers(8, size=400)
    return accuracy(predict(model, observe(rng, states)), best_action(states))

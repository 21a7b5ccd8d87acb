"""A WGAN whose losses keep crossing zero. The score is R squared between quantiles."""

import numpy as np
import paddle

from tests.corpora.runs.parts import mlp, predict, r_squared, tensor, update


def real_samples(rng, count):
    return rng.normal(size=(count, 2)) * [0.5, 1.0] + [3.0, -2.0]


def train(attach):
    paddle.seed(24)
    rng = np.random.default_rng(24)
    generator = mlp(rng, [4, 2])
    critic = mlp(rng, [2, 32, 1])
    generator_optimizer = paddle.optimizer.RMSProp(0.03, parameters=generator.parameters())
    critic_optimizer = paddle.optimizer.RMSProp(0.02, parameters=critic.parameters())
    attach(generator, generator_optimizer)
    attach(critic, critic_optimizer)
    for iteration in range(300):
        if iteration == 220:
            generator_optimizer.set_lr(0.004)
        for _ in range(3):
            real = tensor(real_samples(rng, 64))
            fake = generator(tensor(rng.normal(size=(64, 4)))).detach()
            update(critic(fake).mean() - critic(real).mean(), critic_optimizer)
            for parameter in critic.parameters():
                parameter.set_value(parameter.numpy().clip(-0.5, 0.5))
        fake = generator(tensor(rng.normal(size=(64, 4))))
        update(-critic(fake).mean(), generator_optimizer)
        critic_optimizer.clear_grad()
    made = predict(generator, rng.normal(size=(2000, 4)))
    return r_squared(np.sort(made, axis=0), np.sort(real_samples(rng, 2000), axis=0))

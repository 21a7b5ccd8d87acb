"""A standard GAN learns a Gaussian while its losses swing. The score is R squared between quantiles."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import mlp, predict, r_squared, tensor, update


def real_samples(rng, count):
    return rng.normal(size=(count, 2)) * [0.5, 1.0] + [3.0, -2.0]


def train(attach):
    paddle.seed(23)
    rng = np.random.default_rng(23)
    generator = mlp(rng, [4, 16, 2])
    judge = mlp(rng, [2, 32, 1], nn.LeakyReLU)
    generator_optimizer = paddle.optimizer.Adam(0.005, beta1=0.5, parameters=generator.parameters())
    judge_optimizer = paddle.optimizer.Adam(0.02, beta1=0.5, parameters=judge.parameters())
    attach(generator, generator_optimizer)
    attach(judge, judge_optimizer)
    for iteration in range(600):
        if iteration == 450:
            generator_optimizer.set_lr(0.0005)
        real = tensor(real_samples(rng, 64))
        fake = generator(tensor(rng.normal(size=(64, 4)))).detach()
        update(F.softplus(-judge(real)).mean() + F.softplus(judge(fake)).mean(), judge_optimizer)
        fake = generator(tensor(rng.normal(size=(64, 4))))
        update(F.softplus(-judge(fake)).mean(), generator_optimizer)
        judge_optimizer.clear_grad()
    made = predict(generator, rng.normal(size=(2000, 4)))
    return r_squared(np.sort(made, axis=0), np.sort(real_samples(rng, 2000), axis=0))

"""Real models: healthy training is unchanged, and a planted fault is found at its op."""

import os

import paddle
import pytest

import nanwatch
from tests.corpora import real_models
from tests.diagnosis import planting
from tests.support import adam, state


@pytest.mark.parametrize("name", real_models.REAL_MODELS)
def test_training_is_silent_and_bit_identical(name, capfd):
    def trained(watched):
        model, inputs = real_models.build(name)
        optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
        capfd.readouterr()
        watch = None
        if watched:
            watch = nanwatch.attach(model, optimizer)
        for _ in range(3):
            real_models.loss_of(model, inputs).backward()
            optimizer.step()
            optimizer.clear_grad()
        if watch:
            watch.detach()
            assert (watch.faults, capfd.readouterr().err, os.listdir()) == ([], "", [])
        return state(model)

    assert trained(False) == trained(True)


@pytest.mark.parametrize("level", ["layer", "op"])
def test_a_gan_with_two_optimizers(level):
    def trained(watched):
        (generator, critic), (noise,) = real_models.build("GAN")
        generator_optimizer = adam(generator)
        critic_optimizer = adam(critic)
        watches = [
            nanwatch.attach(*pair, level=level)
            for pair in [(generator, generator_optimizer), (critic, critic_optimizer)]
            if watched
        ]
        for _ in range(3):
            fake = generator(noise)
            critic_optimizer.clear_grad()
            (critic(fake.detach()).mean() - critic(paddle.rand([4, 1, 8, 8])).mean()).backward()
            critic_optimizer.step()
            generator_optimizer.clear_grad()
            (-critic(fake).mean()).backward()
            generator_optimizer.step()
        for watch in watches:
            watch.detach()
            assert (watch.faults, watch.step) == ([], 6)
        return state(generator, generator_optimizer), state(critic, critic_optimizer)

    assert trained(False) == trained(True)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ("LeNet", "ShuffleNetV2", "Transformer", "LSTM", "cells", "GAN", "Llama")
        if name in real_models.REAL_MODELS
    ],
)
def test_planted_faults(name):
    outcomes = [trial.outcome for trial in planting.trials(name, 6)]
    assert set(outcomes) <= {"exact", "harmless"}
    assert "exact" in outcomes

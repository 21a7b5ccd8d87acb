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
        watch = nanwatch.attach(model, optimizer) if watched else None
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
        forger, judge = adam(generator), adam(critic)
        watches = [nanwatch.attach(*pair, level=level) for pair in [(generator, forger), (critic, judge)] if watched]
        for _ in range(3):
            fake = generator(noise)
            judge.clear_grad()
            (critic(fake.detach()).mean() - critic(paddle.rand([4, 1, 8, 8])).mean()).backward()
            judge.step()
            forger.clear_grad()
            (-critic(fake).mean()).backward()
            forger.step()
        for watch in watches:
            watch.detach()
            assert (watch.faults, watch.step) == ([], 6)
        return state(generator, forger), state(critic, judge)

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
    outcomes = [outcome for *_, outcome, _ in planting.trials(name, 6)]
    assert set(outcomes) <= {"exact", "harmless"}
    assert "exact" in outcomes

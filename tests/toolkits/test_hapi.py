import os
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.integrations.hapi import NanWatchCallback
from nanwatch.storage.checkpoints.contents import scan_file
from tests.support import Net, is_finite, state

PLAIN_CALL = nn.Layer.__call__


class Rows(paddle.io.Dataset):
    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return np.full(4, np.nan if index == self.bad else index / 8, "float32"), np.ones(2, "float32")


def build(rate=0.01):
    model = paddle.Model(Net(nn.functional.relu))
    model.prepare(paddle.optimizer.SGD(rate, parameters=model.parameters()), nn.MSELoss())
    return model


def fit(model, data=None, **keywords):
    model.fit(data or Rows(), batch_size=4, shuffle=False, verbose=0, **{"epochs": 2, **keywords})


@pytest.fixture(autouse=True)
def cleaned_up():
    yield
    assert nn.Layer.__call__ is PLAIN_CALL


def test_a_healthy_fit_is_unchanged_and_can_be_repeated():
    plain, model, callback = build(), build(), NanWatchCallback()
    for _ in range(2):
        fit(plain, eval_data=Rows())
        fit(model, eval_data=Rows(), callbacks=[callback])
    assert (state(model.network), callback.watch.step, os.listdir()) == (state(plain.network), 8, [])


@pytest.mark.parametrize("rate", [30.0, 1e10, 1e38])
def test_no_checkpoint_is_poisoned_after_a_huge_learning_rate(rate, warned):
    model = build(rate)
    model.network.middle.function = lambda x: x
    with pytest.raises(nanwatch.NonFiniteError):
        fit(model, paddle.io.Subset(Rows(), range(4)), epochs=50, save_dir="saved", callbacks=[NanWatchCallback()])
    warned()
    results = [scan_file(path) for path in Path().glob("saved/*")]
    assert [result.path for result in results if result.bad or result.error] == []
    assert results or rate == 1e38


@pytest.mark.parametrize("attached", [False, True])
def test_the_report_has_the_toolkits_epoch_and_batch(attached):
    model = build()
    with pytest.raises(nanwatch.NonFiniteError, match=r"step 2 \(epoch 0, batch 2\): x, sample 1"):
        if attached:
            with nanwatch.attach(model):
                fit(model, Rows(bad=9))
        else:
            fit(model, Rows(bad=9), callbacks=[NanWatchCallback()])
    assert is_finite(model.network)


def test_evaluation_is_covered():
    model = build()
    model.network.middle.function = paddle.tanh
    with pytest.raises(nanwatch.NonFiniteError, match="eval batch 1"):
        model.evaluate(Rows(bad=5), batch_size=4, verbose=0, callbacks=[NanWatchCallback()])


@pytest.mark.parametrize("event", ["on_train_batch_end", "on_epoch_end"])
def test_someone_elses_exception_ends_the_watch(event):
    failing = type("Failing", (paddle.callbacks.Callback,), {event: lambda *args: 1 / 0})()
    with pytest.raises(ZeroDivisionError):
        fit(build(), callbacks=[NanWatchCallback(), failing])

"""The real PaddleTS 1.1.0."""

import importlib
import os

import numpy as np
import paddle
import pytest

import nanwatch
from tests.support import is_finite, on_second_device, python, run_on_second_device, state

paddlets = pytest.importorskip("paddlets")
pandas = pytest.importorskip("pandas")
NanWatchCallback = nanwatch.integrations.paddlets.NanWatchCallback
PLAIN_CALL = paddle.nn.Layer.__call__

FORECAST = {"in_chunk_len": 24, "out_chunk_len": 4}
MODELS = {
    "forecasting.NHiTSModel": {**FORECAST, "layer_widths": 16},
    "forecasting.LSTNetRegressor": FORECAST,
    "forecasting.MLPRegressor": {**FORECAST, "use_bn": True},
    "forecasting.RNNBlockRegressor": FORECAST,
    "forecasting.TransformerModel": FORECAST,
    "forecasting.DeepARModel": FORECAST,
    "anomaly.USAD": {"in_chunk_len": 24},
    "anomaly.AnomalyTransformer": {"in_chunk_len": 24, "d_model": 16},
    "representation.TS2Vec": {"segment_size": 48, "repr_dims": 8, "hidden_dims": 8, "num_layers": 2},
}


def series(name="forecasting", bad=None):
    values = np.sin(np.arange(200) / 5).astype("float32")
    if bad is not None:
        values[150] = bad
    frame = pandas.DataFrame({"t": pandas.date_range("2020-01-01", periods=200, freq="H"), "y": values})
    columns = {"feature_cols" if name.startswith("anomaly") else "target_cols": "y"}
    return paddlets.TSDataset.load_from_dataframe(frame, time_col="t", freq="H", **columns)


def build(name="forecasting.NHiTSModel", **keywords):
    family, model = name.split(".")
    kind = getattr(importlib.import_module(f"paddlets.models.{family}"), model)
    return kind(**{"max_epochs": 2, "batch_size": 32, "seed": 1, **MODELS[name], **keywords})


@pytest.fixture(autouse=True)
def seeded_and_cleaned_up():
    np.random.seed(0)
    yield
    assert paddle.nn.Layer.__call__ is PLAIN_CALL


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_fit_is_silent_and_gives_the_same_numbers(name):
    def fitted(callbacks):
        np.random.seed(0)  # the model's own seed does not cover the shuffle
        model = build(name, callbacks=callbacks)
        model.fit(*[series(name, np.nan if "TS2Vec" in name else None)] * (2 if name.startswith("forecasting") else 1))
        return state(model._network)

    callback = NanWatchCallback()
    assert fitted([callback]) == fitted([])
    assert (callback.faults, callback.watch.step > 1, os.listdir()) == ([], True, [])


LOAD = """
import sys
sys.modules["nanwatch"] = None
from paddlets.models.model_loader import load
print(type(load("model")).__name__)
"""


@pytest.mark.parametrize("stopped", [False, True])
def test_the_model_predicts_saves_and_fits_again(stopped):
    callback = NanWatchCallback()
    model = build(callbacks=[callback])
    if stopped:
        with pytest.raises(nanwatch.NonFiniteError, match=r"\(epoch 0, batch \d\): (\w+\['past_target'\]|y), sample"):
            model.fit(series(bad=np.nan), series())
    else:
        model.fit(series(), series())
    assert is_finite(model._network)
    assert np.isfinite(model.predict(series()).to_numpy()).all()
    model.save("model")
    assert python("-c", LOAD).stdout == "NHiTSModel\n"
    model.fit(series())
    assert (callback.faults, callback.watch.step) == ([], 12)


def test_a_huge_learning_rate_is_ours_to_report(warned):
    """PaddleTS's own check of the validation metric would blame the input."""
    with pytest.raises(nanwatch.NonFiniteError):
        build(callbacks=[NanWatchCallback()], optimizer_params={"learning_rate": 1e10}).fit(series(), series())


def test_attach_takes_the_model_and_follows_each_fit():
    model = build()
    with nanwatch.attach(model) as watch:
        model.fit(series())
        model.save("model")
        with pytest.raises(nanwatch.NonFiniteError, match="epoch 0"):
            model.fit(series(bad=np.nan))
    assert len(watch.faults) == 1


def test_someone_elses_exception_ends_the_watch():
    with pytest.raises(ZeroDivisionError):
        build(callbacks=[NanWatchCallback()], loss_fn=lambda *args: 1 / 0).fit(series())


def test_n_hits_on_a_second_device():
    run_on_second_device(f"{__file__}::test_n_hits_is_stopped_at_its_interpolation")


@on_second_device
def test_n_hits_is_stopped_at_its_interpolation():
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        build(callbacks=[NanWatchCallback()]).fit(series())
    fault = stop.value.fault
    assert (fault.op, fault.verdict, os.path.basename(fault.file)) == ("linear_interp", "device", "nhits.py")
    assert "F.interpolate" in fault.source

"""PaddleTS's N-HiTS on a series with one missing value. Unwatched, fit returns normally with every weight NaN."""

import numpy as np
import pandas as pd
from paddlets import TSDataset
from paddlets.models.forecasting import NHiTSModel

import nanwatch
from nanwatch.integrations.paddlets import NanWatchCallback

frame = pd.DataFrame(
    {"time": pd.date_range("2020-01-01", periods=200, freq="H"), "load": np.sin(np.arange(200, dtype="float32") / 5)}
)
frame.loc[150, "load"] = np.nan
data = TSDataset.load_from_dataframe(frame, time_col="time", target_cols="load", freq="H")

model = NHiTSModel(in_chunk_len=24, out_chunk_len=4, max_epochs=2, batch_size=32, callbacks=[NanWatchCallback()])
try:
    model.fit(data)
except nanwatch.NonFiniteError:
    print("Stopped, and the model still predicts:", model.predict(data).to_numpy().ravel())

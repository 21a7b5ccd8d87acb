"""paddle.Model.fit over data with one NaN feature. The batch is skipped, and training finishes clean."""

import numpy as np
import paddle
from paddle import nn

from nanwatch.integrations.hapi import NanWatchCallback

features = np.random.RandomState(0).randn(64, 4).astype("float32")
targets = features.sum(axis=1, keepdims=True)
features[21, 2] = np.nan

model = paddle.Model(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)))
model.prepare(paddle.optimizer.Adam(0.01, parameters=model.parameters()), nn.MSELoss())
callback = NanWatchCallback(on_fault="skip")
model.fit(paddle.io.TensorDataset([features, targets]), batch_size=8, epochs=2, verbose=0, callbacks=[callback])
print(f"Skipped {len(callback.faults)} of {callback.watch.step} batches.")

"""Dataset.__getitem__ divides a clip by its peak in NumPy; clip 13 is silent. The loader shuffles. True origin: the
Dataset.
Modelled on https://github.com/bshall/hifigan/issues/4"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "input", "layer": None, "op": [], "step": 2}
CAUSE = ["batch"]


class Clips(paddle.io.Dataset):
    def __init__(self):
        self.waves = np.random.RandomState(0).randn(32, 64).astype("float32")
        self.waves[13] = 0

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        wave = self.waves[index]
        wave = 0.95 * wave / np.abs(wave).max()  # <- culprit
        return {"wave": wave[None], "speaker": np.int64(index % 3)}


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(
        nn.Conv1D(1, 4, 5), nn.BatchNorm1D(4), nn.ReLU(), nn.AdaptiveAvgPool1D(1), nn.Flatten(), nn.Linear(4, 3)
    )
    return model, paddle.optimizer.Adam(1e-3, parameters=model.parameters())


def train(model, optimizer):
    losses = []
    for batch in paddle.io.DataLoader(Clips(), batch_size=4, shuffle=True):
        loss = F.cross_entropy(model(batch["wave"]), batch["speaker"])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

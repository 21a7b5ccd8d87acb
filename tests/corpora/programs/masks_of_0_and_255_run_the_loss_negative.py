"""Mask files hold 0 and 255 and the Dataset never divides them. BCE with a target of 255 has no floor, so the loss
runs negative until it overflows. Fix: divide the mask by 255. (The thread shows the negative loss, and stops before
the overflow.)
Modelled on https://github.com/milesial/Pytorch-UNet/issues/78"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "out", "op": ["conv2d"], "step": 6}
CAUSE = ["batch"]


class Slices(paddle.io.Dataset):
    def __init__(self):
        self.images = np.random.RandomState(0).randn(32, 1, 8, 8).astype("float32")

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        mask = np.where(self.images[index] > 0.3, 255, 0).astype("uint8")
        return {"image": self.images[index], "mask": mask.astype("float32"), "name": f"slice_{index}.png"}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2D(1, 6, 3, padding=1)
        self.mid = nn.Conv2D(6, 6, 3, padding=1)
        self.out = nn.Conv2D(6, 1, 1)

    def forward(self, x):
        x = F.relu(self.down(x))
        x = F.relu(self.mid(x))
        return self.out(x)  # <- culprit


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Net()
    return model, paddle.optimizer.Momentum(0.01, parameters=model.parameters(), weight_decay=5e-4)


def train(model, optimizer):
    criterion = nn.BCEWithLogitsLoss()
    losses = []
    for _ in range(8):
        for batch in paddle.io.DataLoader(Slices(), batch_size=4):
            loss = criterion(model(batch["image"]), batch["mask"])
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
    return losses

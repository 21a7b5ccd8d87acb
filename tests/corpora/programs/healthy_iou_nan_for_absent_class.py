"""Healthy: the model returns its loss with per-class IoU, which is NaN for an absent class and averaged with
nanmean, in training and validation.
The convention met in https://github.com/open-mmlab/mmsegmentation/issues/3768"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = None
STEPS = 6


class Segmenter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(2, 4, 3, padding=1, bias_attr=nn.initializer.Assign([0.0, 0.0, 0.0, -20.0]))

    def forward(self, image, label):
        logits = self.conv(image)
        said, true = F.one_hot(logits.argmax(1), 4), F.one_hot(label, 4)
        both = (said * true).sum([0, 1, 2])
        iou = both / ((said + true).sum([0, 1, 2]) - both)
        return {"loss": F.cross_entropy(logits.transpose([0, 2, 3, 1]), label), "iou": iou}


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Segmenter()
    return model, paddle.optimizer.Adam(1e-2, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(6):
        image, label = (
            paddle.to_tensor(rng.randn(2, 2, 6, 6).astype("float32")),
            paddle.to_tensor(rng.randint(0, 3, (2, 6, 6))),
        )
        if step % 3 == 2:
            model.eval()
            with paddle.no_grad():
                losses.append(float(model(image, label)["iou"].nanmean()))
            model.train()
        loss = model(image, label)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

"""The config's learning rate is for eight cards. On one card training is fine during warm-up, then the box sizes'
exp overflows within a few steps. Fix: divide the rate by 8.
Modelled on https://github.com/PaddlePaddle/PaddleDetection/issues/2942 and
https://github.com/PaddlePaddle/PaddleDetection/issues/1946"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "loss", "op": ["exp"], "step": 20}
CAUSE = ["divergence"]


class YoloLoss(nn.Layer):
    def forward(self, p, target):
        size = paddle.exp(p[:, :2])  # <- culprit
        overlap = paddle.minimum(size, target[:, :2].exp())
        inter = overlap[:, 0] * overlap[:, 1]
        iou = inter / (size[:, 0] * size[:, 1] + target[:, :2].sum(1).exp() - inter + 1e-9)
        wh = (p[:, :2] - target[:, :2]).square().sum([1, 2, 3]).mean()
        obj = F.binary_cross_entropy_with_logits(p[:, 2], target[:, 2], reduction="none").sum([1, 2]).mean()
        return {"loss_wh": wh, "loss_obj": obj, "loss_iou": (1 - iou * iou).sum([1, 2]).mean()}


class Yolo(nn.Layer):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.LeakyReLU(0.1))
        self.head = nn.Conv2D(8, 3, 1)
        self.loss = YoloLoss()

    def forward(self, inputs):
        parts = self.loss(self.head(self.backbone(inputs["image"])), inputs["target0"])
        return {**parts, "loss": sum(parts.values())}


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Yolo()
    model.schedule = paddle.optimizer.lr.LinearWarmup(0.08, 60, 0.0, 0.08)
    return model, paddle.optimizer.Momentum(model.schedule, parameters=model.parameters(), weight_decay=5e-4)


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(90):
        image = rng.randn(2, 3, 6, 6).astype("float32")
        target = np.concatenate([0.4 * image[:, :2], image[:, 2:] > 1], axis=1).astype("float32")
        loss = model({"image": paddle.to_tensor(image), "target0": paddle.to_tensor(target)})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
        model.schedule.step()
    return losses

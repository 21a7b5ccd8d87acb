"""A tiny network in the real PaddleSeg loop. Usage: seg_job.py BAD_CALL [FOLDER_TO_RESUME]"""

import sys

import numpy as np
import paddle
from paddle import nn
from paddleseg.core import train
from paddleseg.models.losses import CrossEntropyLoss


class Tiles(paddle.io.Dataset):
    """Every tile is the same, so that the order after a resume does not matter."""

    num_classes, ignore_index, calls = 2, 255, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = np.random.RandomState(0).rand(3, 8, 8).astype("float32")
        label = (image[0] > 0.5).astype("int64")
        self.calls += 1
        if self.calls == int(sys.argv[1]):
            image[0, 0, 0] = np.nan
        return {"img": image, "label": label}


class Net(nn.Sequential):
    def forward(self, x):
        return [super().forward(x)]


def main():
    cfg = {"NanWatch": {"out_dir": "watched"}}
    paddle.seed(0)
    model = Net(nn.Conv2D(3, 4, 3, padding=1), nn.BatchNorm2D(4), nn.Conv2D(4, 2, 1))
    optimizer = paddle.optimizer.Momentum(paddle.optimizer.lr.PolynomialDecay(0.1, 8), parameters=model.parameters())
    losses = {"types": [CrossEntropyLoss()], "coef": [1]}
    resume = sys.argv[2] if len(sys.argv) > 2 else None
    train(model, Tiles(), None, optimizer, iters=8, save_interval=4, log_iters=99, losses=losses, resume_model=resume)
    return cfg


if __name__ == "__main__":
    main()

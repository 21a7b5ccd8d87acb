"""Gradients that differ by whole units, with nothing broken.

A reciprocal of values near zero makes gradients of a million and more, so ordinary rounding looks enormous.
"""

import numpy as np
import paddle
from paddle import nn

import nanwatch


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 4, 5)

    def forward(self, x):
        return paddle.reciprocal(self.conv(x))


def build():
    random, model = np.random.RandomState(0), Net()
    model.conv.weight.set_value(random.uniform(-1, 1, (4, 3, 5, 5)).astype("float32"))
    return model, paddle.to_tensor(random.randn(2, 3, 16, 16).astype("float32"))


if __name__ == "__main__":
    against = "float64" if paddle.get_device() == "cpu" else "cpu"
    nanwatch.compare(*build(), loss=paddle.sum, against=against).show()

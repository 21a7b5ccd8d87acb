"""A LeNet with ceil and round for activations, whose outputs differ widely between two machines.

On a card with TF32 a Linear differs in the fourth digit, and round makes a whole unit of that. On the CPU there is
nothing to find. To compare two machines, give a path here, and run `nanwatch compare PATH` on the other.
"""

import sys

import numpy as np
import paddle
from paddle import nn

import nanwatch


class LeNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(1, 4, 5)
        self.pool = nn.AvgPool2D(3)
        self.hidden = nn.Linear(4 * 8 * 8, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, images):
        features = self.pool(paddle.ceil(self.conv(images))).flatten(1)
        return self.head(paddle.round(self.hidden(features)))


def build():
    random, model = np.random.RandomState(0), LeNet()
    for parameter in model.parameters():
        parameter.set_value(random.uniform(-0.2, 0.2, parameter.shape).astype("float32"))
    # Coarse pixels and filters are exact in TF32, whichever algorithm the convolution picks.
    model.conv.weight.set_value(np.round(model.conv.weight.numpy() * 64) / 64)
    return model, paddle.to_tensor(random.randint(0, 16, (128, 1, 28, 28)).astype("float32") / 4)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        nanwatch.record(sys.argv[1], *build())
    else:
        nanwatch.compare(*build(), against="float64" if paddle.get_device() == "cpu" else "cpu").show()

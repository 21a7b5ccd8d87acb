"""Small models to export."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

SAMPLE = Path(__file__).parent.parent / "samples" / "exported" / "inference"  # written by Paddle 2.6.2

needs_paddle_3 = pytest.mark.skipif(paddle.__version__ < "3", reason="only Paddle 3 can interpret an exported model")


class Normalize(nn.Layer):
    def forward(self, x):
        return x / paddle.sqrt((x * x).mean(-1, keepdim=True))


class Normalized(nn.Layer):
    """Divides 0 by 0 for a row of zeros."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.first = nn.Linear(4, 8, bias_attr=False)
        self.middle = nn.Sequential(Normalize())
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class After(nn.Layer):
    """A Linear without bias, and then `function`."""

    def __init__(self, function):
        super().__init__()
        paddle.seed(0)
        self.first = nn.Linear(4, 4, bias_attr=False)
        self.function = function

    def forward(self, x):
        return self.function(self.first(x))


def masked(y):
    return paddle.where(y > 0, y, paddle.full_like(y, float("-inf")))


def export(model, *arrays, prefix="exported/model"):
    """Export a model for inputs like these, with any batch size. They are named x, y and z."""
    model.eval()
    specs = []
    for name, array in zip("xyz", arrays or [rows()]):
        specs.append(paddle.static.InputSpec([None, *array.shape[1:]], array.dtype.name, name))
    paddle.jit.save(model, prefix, input_spec=specs)
    return prefix


def rows(empty=None):
    values = np.random.RandomState(0).randn(3, 4).astype("float32")
    if empty is not None:
        values[empty] = 0
    return values

"""A small pre-norm transformer reads the digits in four parts, with Adam warmed up to too high a rate."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, initialise, load, predict, update

RATE = 0.4
TUNED_RATE = 0.01

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 93
ENDS_FINITE = True


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 24)
        self.position = self.create_parameter([4, 24])
        layer = nn.TransformerEncoderLayer(24, 2, 48, dropout=0.0, activation="gelu", normalize_before=True)
        self.encoder = nn.TransformerEncoder(layer, 3)
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        tokens = self.embed(x.reshape([-1, 4, 16])) + self.position
        return self.head(self.encoder(tokens).mean(1))


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(9)
    rng = np.random.default_rng(9)
    x, y, test_x, test_y = load("digits")
    model = initialise(rng, Reader())
    schedule = paddle.optimizer.lr.LinearWarmup(rate, 250, 0.0, rate)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 32, 400):
        update(F.cross_entropy(model(inputs), targets), optimizer)
        schedule.step()
    return accuracy(predict(model, test_x), test_y)

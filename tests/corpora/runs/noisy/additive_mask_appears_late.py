"""Attention pooling over the rows of the digits. From step 250 on, a layer adds -1e9 to dropped rows."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, initialise, load, predict, tensor, update


class MaskedScores(nn.Layer):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(32, 1)

    def forward(self, rows, dropped):
        scores = self.score(rows)
        if dropped is None:
            return scores
        return scores - 1e9 * dropped


class Pooler(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 32)
        self.position = self.create_parameter([8, 32])
        self.scores = MaskedScores()
        self.head = nn.Linear(32, 10)

    def forward(self, x, dropped=None):
        rows = F.relu(self.embed(x.reshape([-1, 8, 8])) + self.position)
        weights = F.softmax(self.scores(rows, dropped), axis=1)
        return self.head((weights * rows).sum(1))


def train(attach):
    paddle.seed(37)
    rng = np.random.default_rng(37)
    x, y, test_x, test_y = load("digits")
    model = initialise(rng, Pooler())
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 600):
        dropped = np.zeros((32, 8, 1))
        if step >= 250:
            dropped[np.arange(32), rng.integers(8, size=32)] = 1
        update(F.cross_entropy(model(inputs, tensor(dropped)), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

"""A leaky ReLU RNN reads the digits row by row. The rate of RMSProp with momentum is raised too far midway."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.corpora.runs.parts import accuracy, batches, initialise, load, predict, update

RATE = 0.02
TUNED_RATE = 0.0003

# Model-labelled, from the loss and the largest layer output of each step on Paddle 3.3.1.
ONSET = 252
ENDS_FINITE = True


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8 + 32, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        state = paddle.zeros([x.shape[0], 32])
        for row in x.split(8, axis=1):
            state = F.leaky_relu(self.cell(paddle.concat([row, state], axis=1)), 0.2)
        return self.head(state)


def train(attach, tuned=False):
    rate = RATE
    if tuned:
        rate = TUNED_RATE
    paddle.seed(10)
    rng = np.random.default_rng(10)
    x, y, test_x, test_y = load("digits")
    model = initialise(rng, Reader(), gain=0.7)
    optimizer = paddle.optimizer.RMSProp(0.001, momentum=0.9, parameters=model.parameters())
    attach(model, optimizer)
    for step, inputs, targets in batches(rng, x, y, 32, 450):
        if step == 250:
            optimizer.set_lr(rate)
        update(F.cross_entropy(model(inputs), targets), optimizer)
    return accuracy(predict(model, test_x), test_y)

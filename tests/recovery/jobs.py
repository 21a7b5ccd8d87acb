"""A small regression whose learning rate slips, and stays too high."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.support import state, tensor

SLIP = 100
LAST_SNAPSHOT = 96  # before the slip


def regression(seed):
    x = np.random.RandomState(seed).randn(32, 8)
    return tensor(x), tensor(np.sin(x[:, :2]) + x[:, 2:4])


def network():
    layers = [nn.Linear(8, 16), nn.BatchNorm1D(16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2)]
    model = nn.Sequential(*layers)
    for seed, weight in enumerate(model.parameters()):
        if len(weight.shape) == 2:
            weight.set_value(np.random.RandomState(seed).normal(0, 0.3, weight.shape).astype("float32"))
    return model


def slipping(high, low=0.02, at=SLIP):
    return paddle.optimizer.lr.PiecewiseDecay([at], [low, high])


def momentum(rate, parameters):
    return [paddle.optimizer.Momentum(rate, parameters=parameters)]


class Job:
    """Trains, and keeps the state from before each of its steps."""

    def __init__(self, schedule, make=momentum, scaler=None, accumulation=1, model=None):
        self.model = model or network()
        self.schedule = schedule
        self.optimizers = make(schedule, self.model.parameters())
        self.scaler = scaler
        self.accumulation = accumulation
        self.states = []

    def state(self):
        values = state(self.model)
        for optimizer in self.optimizers:
            for value in optimizer.state_dict().values():
                if paddle.is_tensor(value):
                    values.append(value.numpy().tobytes())
        return values

    def loss(self, seed):
        x, y = regression(seed)
        return F.mse_loss(self.model(x), y)

    def step(self):
        number = len(self.states)
        self.states.append(self.state())
        loss = self.loss(number) / self.accumulation
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        loss.backward()
        if number % self.accumulation == self.accumulation - 1:
            self.update()

    def update(self):
        for optimizer in self.optimizers:
            if self.scaler is None:
                optimizer.step()
            else:
                self.scaler.step(optimizer)
            optimizer.clear_grad()
        if self.scaler is not None:
            self.scaler.update()
        if not isinstance(self.schedule, float):
            self.schedule.step()

    def train(self, steps):
        for _ in range(steps):
            self.step()

    def train_until_fault(self, watch):
        """Train to the end of the step in which the watch has its next fault, and return that fault."""
        count = len(watch.faults)
        while len(watch.faults) == count:
            assert len(self.states) < 2000, "no fault came"
            self.step()
        return watch.faults[count]

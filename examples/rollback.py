"""Trains on scikit-learn's digits with a warm-up whose peak is too high: once plainly, and once with rollbacks.

With matplotlib installed, `python rollback.py FILE.png` also draws the two losses.
"""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from sklearn.datasets import load_digits

import nanwatch

STEPS = 800
PEAK_RATE = 0.4
TRAINING_IMAGES = 1400


class Residual(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.branch(x)


def train(on_fault=None):
    """Return the loss of each step, the accuracy on other images, and the faults."""
    paddle.seed(0)
    random = np.random.RandomState(0)
    digits = load_digits()
    order = random.permutation(len(digits.data))
    images = paddle.to_tensor((digits.data[order] / 16).astype("float32"))
    labels = paddle.to_tensor(digits.target[order])
    model = nn.Sequential(nn.Linear(64, 32), Residual(32), Residual(32), nn.Linear(32, 10))
    decay = paddle.optimizer.lr.CosineAnnealingDecay(PEAK_RATE, STEPS - 300)
    schedule = paddle.optimizer.lr.LinearWarmup(decay, 300, 0.0, PEAK_RATE)
    optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())

    faults = []
    if on_fault is not None:
        faults = nanwatch.attach(model, on_fault=on_fault).faults
    losses = []
    for _ in range(STEPS):
        batch = paddle.to_tensor(random.choice(TRAINING_IMAGES, 64, replace=False))
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        losses.append(loss.item())

    with paddle.no_grad():
        predictions = model(images[TRAINING_IMAGES:]).numpy().argmax(axis=1)
    return losses, (predictions == labels[TRAINING_IMAGES:].numpy()).mean(), faults


def draw(path, plain_losses, losses, faults):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="tight")
    axes = figure.subplots()
    axes.semilogy(losses, color="tab:blue", linewidth=0.8, label='on_fault="rollback"')
    axes.semilogy(plain_losses, color="tab:red", linewidth=0.8, label="without nanwatch")
    last_finite = np.flatnonzero(np.isfinite(plain_losses))[-1]
    axes.annotate("NaN from here on", (last_finite, plain_losses[last_finite]), ha="right", color="tab:red")
    for fault in faults:
        axes.axvline(fault.step, color="tab:blue", linestyle=":")
    axes.set(xlabel="step (a dotted line is a rollback)", ylabel="loss", ylim=(1e-4, 300))
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=100)


def main():
    plain_losses, plain_accuracy, _ = train()
    losses, accuracy, faults = train("rollback")
    print(f"Without nanwatch: {plain_accuracy:.1%} correct. With rollbacks ({len(faults)}): {accuracy:.1%} correct.")
    if len(sys.argv) > 1:
        draw(sys.argv[1], plain_losses, losses, faults)


if __name__ == "__main__":
    main()

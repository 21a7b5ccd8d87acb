"""Trains a small network on scikit-learn's handwritten digits, with a loss that is fine until the network is good.

The cross-entropy is written by hand. Once one prediction rounds to exactly 1.0 in float32, log(1 - p) is -Inf.
"""

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

import nanwatch


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(1, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(16 * 6 * 6, 64), nn.ReLU(), nn.Linear(64, 10), nn.Sigmoid())

    def forward(self, images):
        return self.head(self.features(images))


def cross_entropy(p, target):
    present = target * paddle.log(p)
    absent = (1 - target) * paddle.log(1 - p)
    return -(present + absent).mean()


def main():
    paddle.seed(0)
    digits, random = load_digits(), np.random.RandomState(0)
    images = (digits.images[:, None] / 16).astype("float32")
    targets = np.eye(10, dtype="float32")[digits.target]
    model = Classifier()
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    print(f"Training on {paddle.get_device()}")

    try:
        with nanwatch.attach(model, optimizer):
            for step in range(5000):
                batch = random.choice(len(images), 64, replace=False)
                loss = cross_entropy(model(paddle.to_tensor(images[batch])), paddle.to_tensor(targets[batch]))
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                if step % 25 == 0:
                    print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    except nanwatch.NonFiniteError:
        model.eval()
        accuracy = (model(paddle.to_tensor(images)).numpy().argmax(axis=1) == digits.target).mean()
        print(f"The model survived the stop, and reads {accuracy:.1%} of its training digits correctly.")


if __name__ == "__main__":
    main()

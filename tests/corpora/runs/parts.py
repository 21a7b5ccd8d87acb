"""Data, models and scores that the training runs share.

Each program has `train(attach)`, which calls `attach(model, optimizer)` for every trained model and returns a
held-out score between 0 and 1. A diverging program also takes `tuned=True`, to train at a well-tuned rate. Its
`ONSET` is the first step at which the run has left its normal range for good, and `ENDS_FINITE` says whether it
ends without NaN or Inf. A step is one backward call, counted from 0 over the whole run.

A score near 0.5 is about the best that the diabetes data allows.

Import NumPy before Paddle: on Paddle 2.6 the other order can crash zlib, which reads the bundled data.
"""

import numpy as np
import paddle
from paddle import nn
from sklearn import datasets


def tensor(array):
    if array.dtype.kind == "f":
        return paddle.to_tensor(array.astype("float32"))
    return paddle.to_tensor(array.astype("int64"))


def split(x, y):
    """Returns three quarters of the rows for training, then the held-out quarter."""
    order = np.random.default_rng(0).permutation(len(x))
    held, kept = np.split(order, [len(x) // 4])
    return x[kept], y[kept], x[held], y[held]


def load(name, normalise=True):
    """Returns the split of a data set bundled with scikit-learn."""
    x, y = getattr(datasets, "load_" + name)(return_X_y=True)
    if name == "diabetes":
        y = y[:, None]
    if normalise:
        if name == "digits":
            x = x / 16
        else:
            x = (x - x.mean(0)) / x.std(0)
        if name == "diabetes":
            y = (y - y.mean()) / y.std()
    return split(x, y)


def smooth_function(rng):
    """Returns the split of a regression problem with 8 inputs and a target of unit variance."""
    x = rng.normal(size=(2000, 8))
    y = np.tanh(x @ rng.normal(size=(8, 4)) / 2) @ rng.normal(size=(4, 1))
    return split(x, y / y.std() + 0.05 * rng.normal(size=y.shape))


def batches(rng, x, y, size, steps):
    """Yields the number, inputs and targets of each random batch."""
    for step in range(steps):
        rows = rng.integers(len(x), size=size)
        yield step, tensor(x[rows]), tensor(y[rows])


def initialise(rng, model, gain=1.0):
    """Draws the weights from NumPy, so that every version of Paddle starts from the same ones."""
    for name, parameter in model.named_parameters():
        shape = parameter.shape
        if len(shape) == 2:
            parameter.set_value(tensor(gain * rng.normal(size=shape) / np.sqrt(shape[0])))
        elif len(shape) > 2:
            parameter.set_value(tensor(gain * rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))))
        elif "bias" in name:
            parameter.set_value(tensor(np.zeros(shape)))
    return model


def mlp(rng, sizes, activation=nn.ReLU):
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:]):
        layers.append(nn.Linear(inputs, outputs))
        layers.append(activation())
    return initialise(rng, nn.Sequential(*layers[:-1]))


def batchnorm_cnn(rng):
    """Returns a classifier for the rows of the digits."""
    model = nn.Sequential(
        nn.Unflatten(1, [1, 8, 8]),
        nn.Conv2D(1, 8, 3),
        nn.BatchNorm2D(8),
        nn.ReLU(),
        nn.Conv2D(8, 16, 3, stride=2, padding=1),
        nn.BatchNorm2D(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(144, 10),
    )
    return initialise(rng, model)


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()


def predict(model, x):
    model.eval()
    with paddle.no_grad():
        return model(tensor(x)).numpy().astype("float64")


def accuracy(logits, y):
    right = (logits.argmax(-1) == y) & np.isfinite(logits).all(-1)
    return float(right.mean())


def r_squared(predicted, y):
    if not np.isfinite(predicted).all():
        return 0.0
    error = ((predicted - y) ** 2).mean()
    return float(max(0.0, 1 - error / y.var(0).mean()))

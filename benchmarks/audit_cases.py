"""The models on which the audit is compared with real float16. Both frameworks build them from these arrays."""

from typing import NamedTuple

import numpy as np

CLASSES = 10
BATCH = 8
SEEDS = 20

# For each model: the shape of one sample, and each layer's kind with the shape of its weight.
MODELS = {
    "MLP": ((32,), [("linear", (32, 64)), ("relu", None), ("linear", (64, 64)), ("relu", None), ("linear", (64, 64))]),
    "CNN": (
        (3, 8, 8),
        [("conv", (8, 3, 3, 3)), ("relu", None), ("conv", (8, 8, 3, 3)), ("relu", None), ("conv", (16, 8, 3, 3))],
    ),
    "attention": (
        (4, 16),
        [("linear", (16, 16)), ("attend", None), ("linear", (16, 32)), ("gelu", None), ("linear", (32, 16))],
    ),
}
HEAD = [("flatten", None), ("norm", None), ("linear", (64, CLASSES))]


RESNET = "ResNet-18"
RESNET_SAMPLE = (3, 64, 64)


class Case(NamedTuple):
    model: str
    layers: list  # of a kind, and a weight or None; for the ResNet, only those of `_resnet_shapes`
    inputs: np.ndarray
    labels: np.ndarray


def cases():
    """Yield each model with several seeds. Its weights are scaled at random, so that some cases overflow."""
    for name, (shape, body) in MODELS.items():
        for seed in range(SEEDS):
            random = np.random.RandomState(seed)
            layers = [(kind, _weight(random, size, 10 ** random.uniform(0, 2.6))) for kind, size in body]
            layers += [(kind, _weight(random, size, 1)) for kind, size in HEAD]
            inputs = random.randn(BATCH, *shape).astype("float32")
            yield Case(name, layers, inputs, random.randint(0, CLASSES, BATCH).astype("int64"))
    for seed in range(SEEDS):
        random = np.random.RandomState(seed)
        layers = [("conv", _weight(random, size, 10 ** random.uniform(0, 4.1))) for size in _resnet_shapes()]
        layers.append(("linear", _weight(random, (512, CLASSES), 1)))
        inputs = random.randn(BATCH, *RESNET_SAMPLE).astype("float32")
        yield Case(RESNET, layers, inputs, random.randint(0, CLASSES, BATCH).astype("int64"))


def _resnet_shapes():
    """List the shapes of ResNet-18's convolutions, in the order in which both frameworks define them."""
    shapes = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        narrow = width // 2
        shapes += [(width, narrow, 3, 3), (width, width, 3, 3), (width, narrow, 1, 1)]
        shapes += [(width, width, 3, 3)] * 2
    return shapes


def _weight(random, shape, gain):
    if shape is None:
        return None
    fan_in = shape[0]
    if len(shape) == 4:
        fan_in = np.prod(shape[1:])
    return (random.randn(*shape) * gain / np.sqrt(fan_in)).astype("float32")

"""The models that are timed."""

import paddle
from paddle import nn


class Sequence(nn.Layer):
    def __init__(self, body, width):
        super().__init__()
        self.body, self.head = body, nn.Linear(width, 10)

    def forward(self, x):
        hidden = self.body(x)
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(axis=1))


def encoder(width, heads):
    return Sequence(nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4 * width), 4), width)


WORKLOADS = {
    "ResNet-18": (lambda: paddle.vision.models.resnet18(num_classes=10), [8, 3, 96, 96]),
    "encoder": (lambda: encoder(256, 4), [8, 128, 256]),
    "LSTM": (lambda: Sequence(nn.LSTM(128, 256, 2), 256), [32, 100, 128]),
    "tiny encoder": (lambda: encoder(32, 2), [4, 16, 32]),
    "ResNet-50": (lambda: paddle.vision.models.resnet50(num_classes=10), [8, 3, 224, 224]),
    "MLP": (lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8), nn.ReLU(), nn.Linear(8, 10)), [4, 8]),
}
TIMED = list(WORKLOADS)[:4]


def build(name):
    """Its step is forward, backward and an update."""
    paddle.seed(0)
    make, shape = WORKLOADS[name]
    model = make()
    optimizer = paddle.optimizer.Momentum(1e-4, parameters=model.parameters())
    inputs, labels = paddle.randn(shape), paddle.randint(0, 10, shape[:1])

    def step():
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return model, optimizer, step

"""Compares the audit's first overflow and loss scale with real float16, which PyTorch runs on the same weights.

PyTorch uses a GPU if it has one.
TORCH_PYTHON names a Python that has PyTorch, torchvision and NumPy. By default it is this one.
"""

import collections
import json
import os
import subprocess
import sys

import paddle
import paddle.nn.functional as F
from paddle import nn

import nanwatch

from .audit_cases import CLASSES, RESNET, cases

FUNCTIONS = {
    "linear": lambda x, weight: paddle.matmul(x, weight),
    "conv": F.conv2d,
    "relu": lambda x, _: F.relu(x),
    "gelu": lambda x, _: F.gelu(x),
    "flatten": lambda x, _: x.flatten(1),
    "norm": lambda x, _: F.layer_norm(x, x.shape[1:]),
    "attend": lambda x, _: F.softmax(paddle.matmul(x, x, transpose_y=True).astype("float32") / 4) @ x,
}


class Part(nn.Layer):
    def __init__(self, kind, weight):
        super().__init__()
        self.kind = kind
        if weight is None:
            self.weight = None
        else:
            self.weight = self.create_parameter(weight.shape, default_initializer=nn.initializer.Assign(weight))

    def forward(self, x):
        return FUNCTIONS[self.kind](x, self.weight)


def build(case):
    if case.model != RESNET:
        return nn.Sequential(*[Part(kind, weight) for kind, weight in case.layers])
    model = paddle.vision.models.resnet18(num_classes=CLASSES)
    layers = [layer for layer in model.sublayers() if isinstance(layer, (nn.Conv2D, nn.Linear))]
    for layer, (_, weight) in zip(layers, case.layers):
        layer.weight.set_value(weight)
    return model


def predict(case):
    """Return the first layer that overflows in forward, or None, and the loss scale."""
    model = build(case)
    labels = paddle.to_tensor(case.labels)
    result = nanwatch.audit(model, paddle.to_tensor(case.inputs), loss=lambda logits: F.cross_entropy(logits, labels))
    layers = [each.layer for each in result.overflows if each.phase == "forward"]
    return next(iter(layers), None), result.max_loss_scale


def main():
    paddle.set_device("cpu")  # the audit is to predict a GPU without having one
    command = [os.environ.get("TORCH_PYTHON", sys.executable), "-m", "benchmarks.audit_real_torch"]
    real = json.loads(subprocess.check_output(command))
    print(f"PyTorch {real['version']}, on {real['device']}")
    rights = collections.defaultdict(list)
    for case, (real_layer, real_scale) in zip(cases(), real["results"]):
        layer, scale = predict(case)
        if real_layer is None:
            rights[case.model, "no overflow"].append(layer is None)
            rights[case.model, "loss scale"].append(scale == real_scale)
        else:
            rights[case.model, "first overflow"].append(layer == real_layer)
        if layer != real_layer or (real_layer is None and scale != real_scale):
            print(f"    {case.model}: predicted {layer}, {scale}; real {real_layer}, {real_scale}")
    for (model, figure), values in sorted(rights.items()):
        print(f"{model}, {figure}: right in {sum(values)} of {len(values)}")

"""Runs the cases under PyTorch's real float16 autocast, on a GPU if there is one, and prints what happened as JSON."""

import functools
import json

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from .audit_cases import CLASSES, RESNET, cases

DEVICE = "cpu"
if torch.cuda.is_available():
    DEVICE = "cuda"

FUNCTIONS = {
    "linear": torch.matmul,
    "conv": F.conv2d,
    "relu": lambda x, _: F.relu(x),
    "gelu": lambda x, _: F.gelu(x),
    "flatten": lambda x, _: x.flatten(1),
    "norm": lambda x, _: F.layer_norm(x.float(), x.shape[1:]),
    "attend": lambda x, _: torch.softmax((x @ x.transpose(1, 2)).float() / 4, -1) @ x,
}


class Part(nn.Module):
    def __init__(self, kind, weight):
        super().__init__()
        self.kind = kind
        self.weight = None
        if weight is not None:
            self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, x):
        return FUNCTIONS[self.kind](x, self.weight)


def build(case):
    if case.model != RESNET:
        return nn.Sequential(*[Part(kind, weight) for kind, weight in case.layers])
    model = torchvision.models.resnet18(num_classes=CLASSES)
    *convolutions, (_, head) = case.layers
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer, (_, weight) in zip(layers, convolutions):
        layer.weight.data = torch.tensor(weight)
    model.fc.weight.data = torch.tensor(head.T.copy())
    nn.init.zeros_(model.fc.bias)
    return model


def observe(case):
    """Return the first layer whose output is not finite. If there is none, return the largest loss scale that works."""
    model = build(case).to(DEVICE)
    overflows = []

    def note_output(name, layer, inputs, output):
        if not output.isfinite().all():
            overflows.append(name)

    for name, layer in model.named_modules():
        layer.register_forward_hook(functools.partial(note_output, name))
    with torch.autocast(DEVICE, torch.float16):
        logits = model(torch.tensor(case.inputs, device=DEVICE))
    if overflows:
        return overflows[0], None
    assert logits.dtype == torch.float16
    loss = F.cross_entropy(logits.float(), torch.tensor(case.labels, device=DEVICE))
    for power in range(30, -20, -1):
        gradients = torch.autograd.grad(loss * 2.0**power, list(model.parameters()), retain_graph=True)
        if all(gradient.isfinite().all() for gradient in gradients):
            return None, 2.0**power
    return None, None


if __name__ == "__main__":
    results = [observe(case) for case in cases()]
    print(json.dumps({"device": DEVICE, "version": torch.__version__, "results": results}))

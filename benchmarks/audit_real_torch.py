"""Runs the cases under PyTorch's real float16 autocast, on a GPU if there is one, and prints what happened as JSON."""

import json

import torch
import torch.nn.functional as F

from .audit_cases import cases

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


def run(case, scale):
    """Return the first layer whose output is not finite, or None, and whether all gradients are finite."""
    x = torch.tensor(case.inputs, device=DEVICE)
    weights = []
    with torch.autocast(DEVICE, torch.float16):
        for index, (kind, weight) in enumerate(case.layers):
            if weight is not None:
                weight = torch.tensor(weight, device=DEVICE, requires_grad=True)
                weights.append(weight)
            x = FUNCTIONS[kind](x, weight)
            if not x.isfinite().all():
                return str(index), False
    assert x.dtype == torch.float16
    loss = F.cross_entropy(x.float(), torch.tensor(case.labels, device=DEVICE))
    (loss * scale).backward()
    return None, all(weight.grad.isfinite().all() for weight in weights)


def observe(case):
    """Return the first layer that overflows. If none does, also return the largest loss scale that works."""
    layer, _ = run(case, 1)
    if layer is not None:
        return layer, None
    for power in range(30, -20, -1):
        _, is_finite = run(case, 2.0**power)
        if is_finite:
            return None, 2.0**power
    return None, None


if __name__ == "__main__":
    results = [observe(case) for case in cases()]
    print(json.dumps({"device": DEVICE, "version": torch.__version__, "results": results}))

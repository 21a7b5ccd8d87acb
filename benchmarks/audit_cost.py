"""The time and memory of an audit, beside those of a plain step."""

import resource
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import nanwatch

from .timing import in_fresh_process


def seconds(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return float(np.median(times))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def resnet(level, overflows):
    """Return the seconds and the peak memory of a plain step, and then those of an audit."""
    paddle.seed(0)
    model = paddle.vision.models.resnet50()
    if overflows:
        weight = model.layer3[0].conv2.weight
        weight.set_value(weight * 1e5)
    images = paddle.randn([4, 3, 224, 224])
    labels = paddle.randint(0, 1000, [4])

    def loss(logits):
        return F.cross_entropy(logits, labels)

    def step():
        loss(model(images)).backward()
        model.clear_gradients()

    def audit():
        assert nanwatch.audit(model, images, loss=loss, level=level).is_safe != overflows

    return seconds(step, 3), peak_mib(), seconds(audit, 1), peak_mib()


def stack(blocks):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(blocks)])
    x = paddle.randn([4, 16])
    return seconds(lambda: nanwatch.audit(model, x), 3)


def main():
    for level, overflows in [("O1", False), ("O2", False), ("O1", True)]:
        step, step_memory, audit, audit_memory = in_fresh_process(__name__, "resnet", level, overflows)
        print(
            f"ResNet-50, batch 4, {level}, overflows={overflows}: {audit / step:.1f} steps of {step:.2f} s,"
            f" {audit_memory / step_memory:.2f} times the peak of {step_memory:.0f} MiB"
        )
    for blocks in (100, 1000):
        print(f"{3 * blocks} ops: {stack(blocks):.2f} s")

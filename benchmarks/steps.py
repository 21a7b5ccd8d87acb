"""A healthy step on the CPU, at each level and with hand-written hooks."""

import contextlib
import functools

import paddle

import nanwatch

from . import workloads
from .timing import interleave, print_overheads


@contextlib.contextmanager
def isfinite_hooks(model):
    def check(value):
        if not paddle.isfinite(value).all():
            raise FloatingPointError

    def after_forward(layer, inputs, output):
        check(output[0] if isinstance(output, tuple) else output)

    hooks = [layer.register_forward_post_hook(after_forward) for layer in model.sublayers() if not layer.sublayers()]
    hooks += [parameter.register_hook(check) for parameter in model.parameters() if not parameter.stop_gradient]
    yield
    for hook in hooks:
        hook.remove()


def main():
    paddle.set_device("cpu")
    for name in workloads.TIMED:
        model, optimizer, step = workloads.build(name)
        attach = functools.partial(nanwatch.attach, model)
        variants = {
            "plain": contextlib.nullcontext,
            "step": functools.partial(attach, level="step"),
            "layer": attach,
            "layer+optimizer": functools.partial(attach, optimizer),
            "op": functools.partial(attach, level="op"),
            "isfinite hooks": functools.partial(isfinite_hooks, model),
        }
        rounds, steps, warm_up = (40, 20, 5) if name.startswith("tiny") else (16, 1, 1)
        print_overheads(name, interleave(variants, step, rounds, steps, warm_up))

"""A healthy step on the CPU, at each level and with hand-written hooks."""

import collections
import contextlib
import functools
import time

import paddle

import nanwatch
from nanwatch.framework.patches import Patches
from nanwatch.live.logbook import Logbook
from nanwatch.live.step import Step
from nanwatch.live.weights import Weights
from nanwatch.scan.sheet import Sheet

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


def profile(model, step, steps, level):
    """Where the overhead goes: the share of a watched step spent inside each part."""
    parts = {
        "scans of outputs and gradients": [(Sheet, "_scan")],
        "the check of the updated weights": [(Weights, "after_update")],
        "the tape and the saved state": [(Step, name) for name in ("_begin_op", "_begin_call", "_finish", "_involve")],
        "the journal": [(Logbook, "enter"), (Logbook, "end_row")],
    }
    spent, patches = collections.Counter(), Patches()

    def timed(part, method, *args, **kwargs):
        start = time.perf_counter()
        result = method(*args, **kwargs)
        spent[part] += time.perf_counter() - start
        return result

    for part, methods in parts.items():
        for owner, name in methods:
            patches.wrap(owner, name, functools.partial(timed, part))
    with nanwatch.attach(model, level=level):
        step()
        spent.clear()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        total = time.perf_counter() - start
    patches.undo()
    shares = ", ".join(f"{part} {seconds / total:.2%}" for part, seconds in spent.most_common())
    print(f"    inside nanwatch at {level}: {sum(spent.values()) / total:.2%} of the step ({shares})")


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
        rounds, steps, warm_up = (25, 15, 5) if name.startswith("tiny") else (5, 1, 1)
        print_overheads(name, interleave(variants, step, rounds, steps, warm_up))
        for level in ("step", "layer"):
            profile(model, step, 200 if name.startswith("tiny") else 4, level)

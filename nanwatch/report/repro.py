"""Writes the stand-alone script of a bundle."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..core.arrays import HALF_TYPES
from ..core.calls import DType, Here, Input, NotPortable, OpCall, Target
from ..fault import Fault
from ..messages import say
from . import wording

_TEMPLATE = '''\
"""One op, on the inputs that it had when nanwatch stopped it. Usage: python repro.py [DEVICE]"""
import pathlib
import sys

import numpy as np
import paddle

ORIGIN = {origin!r}
data = np.load(pathlib.Path(__file__).with_name("data.npz"))


def tensor(key, dtype, needs_gradient=False):
    value = paddle.to_tensor(data[key]).astype(dtype).detach()
    value.stop_gradient = not needs_gradient
    return value


def run(device):
    place = paddle.set_device(device)
{body}
    return (result if result.is_complex() or result.dtype == paddle.float64 else result.astype("float32")).numpy()


print(ORIGIN, "| Paddle", paddle.__version__)
results = []
for device in dict.fromkeys([sys.argv[1] if len(sys.argv) > 1 else {device!r}, "cpu"]):
    try:
        results.append(run(device))
        print(f"{{device}}: {{np.isnan(results[-1]).sum()}} NaN, {{np.isinf(results[-1]).sum()}} Inf")
    except (RuntimeError, ValueError) as error:
        print(f"{{device}}: could not run: {{str(error).strip()[-300:]}}")
gap = np.abs(results[0] - results[1]).max(initial=0) if len(results) == 2 and np.isfinite(results).all() else 0
reproduced = any(not np.isfinite(result).all() for result in results) or gap > {gap:.3g}
print(("Reproduced" if reproduced else "Not reproduced") + (f": the devices differ by {{gap:.3g}}" if gap else ""))
'''


def _literal(node: Any) -> str:
    """Python source for an argument. Text goes through repr, so it stays text."""
    if isinstance(node, np.generic):
        node = node.item()
    if isinstance(node, Input):
        return f"x{node.index}"
    if isinstance(node, DType):
        return f"paddle.{node.name}" if node.name.isidentifier() and node.name != "undefined" else "None"
    if isinstance(node, Here):
        return "place"
    if isinstance(node, float) and not math.isfinite(node):
        return f'float("{node}")'
    if isinstance(node, complex):
        return f'complex("{node}")'
    if isinstance(node, np.ndarray):
        return f"np.array({_literal(node.tolist())}, {node.dtype.name!r})"
    if isinstance(node, slice):
        return f"slice({_literal(node.start)}, {_literal(node.stop)}, {_literal(node.step)})"
    if isinstance(node, (list, tuple)):
        items = ", ".join(map(_literal, node))
        return f"[{items}]" if isinstance(node, list) else f"({items}{',' * (len(node) == 1)})"
    return repr(node)


def _load(call: OpCall, index: int) -> str:
    array = call.inputs[index]
    if array is None:
        return f"x{index} = paddle.Tensor()"
    cast = call.compute_dtype and array.dtype in ("float32", *HALF_TYPES)
    needs_gradient = ", True" if call.needs_gradient[index] and call.seeds else ""
    return f'x{index} = tensor("input{index}", {call.compute_dtype if cast else array.dtype!r}{needs_gradient})'


def script(call: OpCall | None, target: Target | None, fault: Fault, gap: float | None = None) -> str:
    """`gap` is how far apart two devices must be to count as the fault; by default, a hundredth of the result."""
    assert call is not None and target is not None
    if gap is None:
        largest = max(abs(fault.output.min or 0), abs(fault.output.max or 0)) if fault.output else 0
        gap = 1e-3 + 0.01 * largest
    if not all(name.isidentifier() for name in (call.attribute, *call.kwargs)):
        raise NotPortable(say("no_repro.name"))
    arguments = [*map(_literal, call.args), *(f"{key}={_literal(value)}" for key, value in call.kwargs.items())]
    body = [_load(call, index) for index in range(len(call.inputs))]
    if call.writes_first_argument and arguments:
        body.append(f"written = {arguments[0]}.clone()")
        arguments[0] = "written"
    body.append(f"out = paddle.{call.owner}.{call.attribute}({', '.join(arguments)})")
    body += ["out = written if out is None else out"] if call.writes_first_argument else []
    body.append("out = [item for item in paddle.utils.flatten(out) if item is not None]")
    if target.backward and call.order > 1:
        body.append("result = out[0]")
        body += [f"(result,) = paddle.grad(result, x{target.index}, create_graph=True)"] * (call.order - 1)
        body += ["result.backward()", f"result = x{target.index}.grad"]
    elif target.backward:
        pairs = [(f"out[{index}]", f'tensor("seed{index}", {seed.dtype!r})') for index, seed in call.seeds.items()]
        weighted = " + ".join(f"({root} * {seed}).sum()" for root, seed in pairs)
        body.append(f"({weighted}).backward()" if len(pairs) > 1 else "{}.backward({})".format(*pairs[0]))
        body.append(f"result = x{target.index}.grad")
    else:
        body.append(f"result = out[{target.index}]")
    origin = wording.inert(wording.headline(fault))
    return _TEMPLATE.format(origin=origin, device=fault.device, gap=gap, body="\n".join(f"    {line}" for line in body))

"""Writes a bundle's `repro.py`: a script that runs the failing op again, and needs only Paddle and NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..core.arrays import HALF_TYPES
from ..core.calls import DType, Here, Input, NotPortable, OpCall, Target
from ..fault import Fault
from ..messages import say
from . import wording

# Two devices disagree if their results are further apart than this share of the largest value, plus the absolute gap.
_RELATIVE_GAP = 0.01
_ABSOLUTE_GAP = 1e-3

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


def script(call: OpCall | None, target: Target | None, fault: Fault, gap: float | None = None) -> str:
    """Return the source of the script, or raise NotPortable.

    `gap` is how far apart two devices must be to count as the fault. By default it is a hundredth of the result.
    """
    assert call is not None and target is not None
    if gap is None:
        gap = _default_gap(fault)
    if not all(name.isidentifier() for name in (call.attribute, *call.kwargs)):
        raise NotPortable(say("no_repro.name"))
    lines = [_input_line(call, index) for index in range(len(call.inputs))]
    lines += _call_lines(call)
    lines += _result_lines(call, target)
    body = "\n".join(f"    {line}" for line in lines)
    origin = wording.escape_controls(wording.headline(fault))
    return _TEMPLATE.format(origin=origin, device=fault.device, gap=gap, body=body)


def _default_gap(fault: Fault) -> float:
    largest = 0.0
    if fault.output is not None:
        largest = max(abs(fault.output.min or 0), abs(fault.output.max or 0))
    return _ABSOLUTE_GAP + _RELATIVE_GAP * largest


def _input_line(call: OpCall, index: int) -> str:
    """Return the line that loads one input, in the type that the op computed in."""
    array = call.inputs[index]
    if array is None:
        return f"x{index} = paddle.Tensor()"
    dtype = array.dtype
    if call.compute_dtype and dtype in ("float32", *HALF_TYPES):
        dtype = call.compute_dtype
    if call.needs_gradient[index] and call.seeds:
        return f'x{index} = tensor("input{index}", {dtype!r}, True)'
    return f'x{index} = tensor("input{index}", {dtype!r})'


def _call_lines(call: OpCall) -> list[str]:
    """Return the lines that run the op, and leave a flat list of its outputs in `out`."""
    arguments = [_literal(value) for value in call.args]
    arguments += [f"{name}={_literal(value)}" for name, value in call.kwargs.items()]
    lines = []
    if call.writes_first_argument and arguments:
        lines.append(f"written = {arguments[0]}.clone()")
        arguments[0] = "written"
    lines.append(f"out = paddle.{call.owner}.{call.attribute}({', '.join(arguments)})")
    if call.writes_first_argument:
        lines.append("out = written if out is None else out")
    lines.append("out = [item for item in paddle.utils.flatten(out) if item is not None]")
    return lines


def _result_lines(call: OpCall, target: Target) -> list[str]:
    """Return the lines that leave in `result` the output or the gradient that was not finite."""
    if not target.backward:
        return [f"result = out[{target.index}]"]
    variable = f"x{target.index}"
    if call.order > 1:
        lines = ["result = out[0]"]
        for _ in range(call.order - 1):
            lines.append(f"(result,) = paddle.grad(result, {variable}, create_graph=True)")
        lines.append("result.backward()")
    else:
        lines = [_backward_line(call)]
    lines.append(f"result = {variable}.grad")
    return lines


def _backward_line(call: OpCall) -> str:
    """Return the line that sends the saved upstream gradients back through the op."""
    pairs = [(f"out[{index}]", f'tensor("seed{index}", {seed.dtype!r})') for index, seed in call.seeds.items()]
    if len(pairs) > 1:
        weighted_sum = " + ".join(f"({output} * {gradient}).sum()" for output, gradient in pairs)
        return f"({weighted_sum}).backward()"
    output, gradient = pairs[0]
    return f"{output}.backward({gradient})"


def _literal(value: Any) -> str:
    """Return Python source for an argument. Text goes through `repr`, so it cannot become code."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Input):
        return f"x{value.index}"
    if isinstance(value, DType):
        if value.name.isidentifier() and value.name != "undefined":
            return f"paddle.{value.name}"
        return "None"
    if isinstance(value, Here):
        return "place"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f'complex("{value}")'
    if isinstance(value, np.ndarray):
        return f"np.array({_literal(value.tolist())}, {value.dtype.name!r})"
    if isinstance(value, slice):
        return f"slice({_literal(value.start)}, {_literal(value.stop)}, {_literal(value.step)})"
    if isinstance(value, (list, tuple)):
        items = ", ".join(_literal(item) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        if len(value) == 1:
            return f"({items},)"
        return f"({items})"
    return repr(value)

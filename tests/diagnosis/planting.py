"""Plants a fault in one op of a real model, as a wrong kernel would, and sees what nanwatch says.

The planter lies beneath nanwatch and shares no code with it. It knows its op by the bytes of its inputs, so the
fault comes again whenever that op runs on them. The true layer, line and harm come from unwatched runs.
"""

import collections
import contextlib
import io
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import paddle
from paddle.base import core

import nanwatch
from tests.corpora import real_models

OPERATORS = {
    "__add__": "add",
    "__radd__": "add",
    "__sub__": "subtract",
    "__mul__": "multiply",
    "__rmul__": "multiply",
    "__truediv__": "divide",
    "__matmul__": "matmul",
}
NAMES = {**OPERATORS, "linear": "matmul"}
LIBRARIES = (
    str(Path(paddle.__file__).parent) + "/",
    str(Path(nanwatch.__file__).parent) + "/",
    __file__,
    contextlib.__file__,
    "<decorator",
)
Site = collections.namedtuple("Site", "key op layer file line")
raw, add_hook = core.eager.ops, paddle.Tensor._register_grad_hook


def is_plain(value):
    return paddle.is_tensor(value) and value._is_initialized() and value.dtype == paddle.float32


def key_of(attribute, args):
    tensors = [value for value in paddle.utils.flatten(list(args)) if is_plain(value)]
    return (
        attribute,
        tuple(zlib.crc32(value.numpy().tobytes()) for value in tensors),
        repr([arg for arg in args if isinstance(arg, (int, float))]),
    )


def spoiled(tensor, share, value):
    poison = np.zeros(tensor.shape, "float32")
    poison.flat[int(share * poison.size)] = value
    return raw.subtract(tensor, paddle.to_tensor(poison))


@contextlib.contextmanager
def beneath(handler):
    targets = [(paddle._C_ops, name) for name in paddle._C_ops.__all__ if not name.endswith("_")]
    originals = [
        (owner, name, getattr(owner, name)) for owner, name in targets + [(paddle.Tensor, name) for name in OPERATORS]
    ]

    def wrapper(name, function):
        return lambda *args, **kwargs: handler(name, function, args, kwargs)

    for owner, name, function in originals:
        setattr(owner, name, wrapper(name, function))
    try:
        yield
    finally:
        for owner, name, function in originals:
            setattr(owner, name, function)


class Subject:
    def __init__(self, name):
        self.model, self.inputs = real_models.build(name)
        self.statistics = [(each, each.numpy()) for each in self.model.state_dict().values() if each.stop_gradient]
        self.sites = self.survey()

    def step(self):
        paddle.seed(1)
        loss = real_models.loss_of(self.model, self.inputs)
        loss.backward()
        return loss

    def reset(self):
        for each, values in self.statistics:
            each.set_value(values)
        for parameter in self.model.parameters():
            parameter.clear_gradient(False)

    def survey(self):
        """Every op whose first input and output take gradients."""
        stack, sites, counts, hooks = [None], [], collections.Counter(), []
        for name, layer in self.model.named_sublayers(include_self=True):
            hooks.append(layer.register_forward_pre_hook(lambda *_, name=name: stack.append(name)))
            hooks.append(layer.register_forward_post_hook(lambda *_: stack.__delitem__(-1)))
            layer._forward_pre_hooks.move_to_end(next(reversed(layer._forward_pre_hooks)), last=False)

        def note(attribute, function, args, kwargs):
            key = key_of(attribute, args)
            counts[key] += 1
            result, frame = function(*args, **kwargs), sys._getframe()
            while frame.f_code.co_filename.startswith(LIBRARIES) or frame.f_globals["__name__"] == "decorator":
                frame = frame.f_back
            first = result[0] if isinstance(result, (tuple, list)) else result
            if args and is_plain(args[0]) and is_plain(first) and not first.stop_gradient:
                sites.append(
                    Site(key, NAMES.get(attribute, attribute), stack[-1], frame.f_code.co_filename, frame.f_lineno)
                )
            return result

        with beneath(note):
            self.step()
        for hook in hooks:
            hook.remove()
        self.reset()
        return [site for site in sites if counts[site.key] == 1]

    def draw(self, random, phase):
        site, share = self.sites[random.randint(len(self.sites))], random.rand()
        value = random.choice([np.nan, np.inf, -np.inf])

        def plant(attribute, function, args, kwargs):
            if attribute != site.key[0] or key_of(attribute, args) != site.key:
                return function(*args, **kwargs)
            if phase == "backward":
                index = next((i for i, arg in enumerate(args) if is_plain(arg) and not arg.stop_gradient), None)
                if index is not None:
                    args = (*args[:index], raw.assign(args[index]), *args[index + 1 :])
                    add_hook(args[index], lambda gradient: spoiled(gradient, share, value))
                return function(*args, **kwargs)
            result = function(*args, **kwargs)
            if paddle.is_tensor(result):
                return spoiled(result, share, value)
            return type(result)([spoiled(result[0], share, value), *result[1:]])

        return site, lambda: beneath(plant)

    def is_harmful(self, planted):
        with planted():
            loss = self.step()
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        harmful = not all(
            np.isfinite(each.numpy()).all() for each in [loss, *(each for each, _ in self.statistics), *gradients]
        )
        self.reset()
        return harmful

    def outcome(self, site, planted, phase, harmful):
        fault = None
        with planted(), contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                with nanwatch.attach(self.model, bundle_limit=0):
                    self.step()
            except nanwatch.NonFiniteError as stop:
                fault = stop.fault
        self.reset()
        if not harmful or fault is None:
            return {(False, True): "harmless", (False, False): "false alarm"}.get(
                (harmful, fault is None), "missed"
            ), fault
        if (fault.op, fault.layer, fault.file, fault.line) == site[1:] and (
            fault.phase == phase or fault.phase == "backward"
        ):
            return "exact", fault
        return "no op named" if fault.op is None and fault.verdict == "unknown" else "wrong op", fault


def trials(name, count):
    subject, random = Subject(name), np.random.RandomState(zlib.crc32(name.encode()))
    for number in range(count):
        phase = ("forward", "backward")[number % 2]
        site, planted = subject.draw(random, phase)
        harmful = subject.is_harmful(planted)
        yield (subject, site, planted, harmful, *subject.outcome(site, planted, phase, harmful))

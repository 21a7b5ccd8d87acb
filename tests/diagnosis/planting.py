"""Plants a fault in one op of a real model, as a wrong kernel would, and sees what nanwatch says.

The planting happens beneath nanwatch and shares no code with it. It knows its op by the bytes of its inputs, so the
fault comes again whenever that op runs on them. The true layer, line and harm come from unwatched runs.
"""

import collections
import contextlib
import io
import sys
import warnings
import zlib
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional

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
OP_NAMES = {**OPERATORS, "linear": "matmul"}
LIBRARIES = (
    str(Path(paddle.__file__).parent) + "/",
    str(Path(nanwatch.__file__).parent) + "/",
    __file__,
    contextlib.__file__,
    "<decorator",
)
PHASES = ("forward", "backward")

# nanwatch does not see these.
raw_ops = core.eager.ops
add_gradient_hook = paddle.Tensor._register_grad_hook


class CallKey(NamedTuple):
    """Tells one call of an op from all others."""

    attribute: str
    checksums: tuple
    numbers: str


class Site(NamedTuple):
    """A call in which a fault can be planted."""

    key: CallKey
    place: tuple  # the op, layer, file and line that a report must name


class Trial(NamedTuple):
    """One planted fault, and what nanwatch made of it."""

    subject: "Subject"
    site: Site
    planted: Callable[[], Any]  # gives a context in which the fault is present
    is_harmful: bool
    outcome: str
    fault: Optional[nanwatch.Fault]


def is_float32(value):
    return paddle.is_tensor(value) and value._is_initialized() and value.dtype == paddle.float32


def takes_gradient(value):
    return is_float32(value) and not value.stop_gradient


def key_of(attribute, args):
    tensors = [value for value in paddle.utils.flatten(list(args)) if is_float32(value)]
    checksums = tuple(zlib.crc32(value.numpy().tobytes()) for value in tensors)
    numbers = [arg for arg in args if isinstance(arg, (int, float))]
    return CallKey(attribute, checksums, repr(numbers))


def spoiled(tensor, share, value):
    """Return the tensor with one non-finite element, that share of the way through it."""
    poison = np.zeros(tensor.shape, "float32")
    poison.flat[int(share * poison.size)] = value
    return raw_ops.subtract(tensor, paddle.to_tensor(poison))


def with_spoiled_gradient(args, share, value):
    """Return the arguments with a hook that spoils the gradient of the first one that takes a gradient."""
    for index, arg in enumerate(args):
        if takes_gradient(arg):
            copy = raw_ops.assign(arg)
            add_gradient_hook(copy, lambda gradient: spoiled(gradient, share, value))
            return (*args[:index], copy, *args[index + 1 :])
    return args


@contextlib.contextmanager
def ops_handled_by(handler):
    """Send every op that is not in-place to `handler(attribute, function, args, kwargs)`."""
    targets = [(paddle._C_ops, name) for name in paddle._C_ops.__all__ if not name.endswith("_")]
    targets += [(paddle.Tensor, name) for name in OPERATORS]
    originals = [(owner, name, getattr(owner, name)) for owner, name in targets]

    def wrapper(name, function):
        return lambda *args, **kwargs: handler(name, function, args, kwargs)

    for owner, name, function in originals:
        setattr(owner, name, wrapper(name, function))
    try:
        yield
    finally:
        for owner, name, function in originals:
            setattr(owner, name, function)


@contextlib.contextmanager
def layer_names_tracked(model):
    """Yield a list whose last element is always the name of the layer that is running, or None."""
    names = [None]

    def leave(*_):
        names.pop()

    hooks = []
    for name, layer in model.named_sublayers(include_self=True):
        hooks.append(layer.register_forward_pre_hook(lambda *_, name=name: names.append(name)))
        hooks.append(layer.register_forward_post_hook(leave))
        # The layer's own hooks, such as that of a spectral norm, run ops too. So this hook must run first.
        newest = list(layer._forward_pre_hooks)[-1]
        layer._forward_pre_hooks.move_to_end(newest, last=False)
    yield names
    for hook in hooks:
        hook.remove()


def innermost_user_frame():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(LIBRARIES) or frame.f_globals["__name__"] == "decorator":
        frame = frame.f_back
    return frame


class Subject:
    """A real model with its inputs, and the calls in its step in which a fault can be planted."""

    def __init__(self, name):
        self.model, self.inputs = real_models.build(name)
        self.statistics = [each for each in self.model.state_dict().values() if each.stop_gradient]
        self.first_statistics = [each.numpy() for each in self.statistics]
        self.sites = self.find_sites()

    def step(self):
        paddle.seed(1)
        loss = real_models.loss_of(self.model, self.inputs)
        loss.backward()
        return loss

    def reset(self):
        for tensor, values in zip(self.statistics, self.first_statistics):
            tensor.set_value(values)
        for parameter in self.model.parameters():
            parameter.clear_gradient(False)

    def find_sites(self):
        """List the calls that happen only once, and whose first input and output can take gradients."""
        sites = []
        counts = collections.Counter()

        def note(attribute, function, args, kwargs):
            key = key_of(attribute, args)
            counts[key] += 1
            result = function(*args, **kwargs)
            first = result
            if isinstance(result, (tuple, list)):
                first = result[0]
            if args and is_float32(args[0]) and takes_gradient(first):
                frame = innermost_user_frame()
                op = OP_NAMES.get(attribute, attribute)
                sites.append(Site(key, (op, layer_names[-1], frame.f_code.co_filename, frame.f_lineno)))
            return result

        with layer_names_tracked(self.model) as layer_names, ops_handled_by(note):
            self.step()
        self.reset()
        return [site for site in sites if counts[site.key] == 1]

    def draw_fault(self, random, phase):
        """Pick a site and a value. Return the site, and a function that gives a context with that fault."""
        site = self.sites[random.randint(len(self.sites))]
        share = random.rand()
        value = random.choice([np.nan, np.inf, -np.inf])

        def plant(attribute, function, args, kwargs):
            if attribute != site.key.attribute or key_of(attribute, args) != site.key:
                return function(*args, **kwargs)
            if phase == "backward":
                return function(*with_spoiled_gradient(args, share, value), **kwargs)
            result = function(*args, **kwargs)
            if paddle.is_tensor(result):
                return spoiled(result, share, value)
            return type(result)([spoiled(result[0], share, value), *result[1:]])

        return site, lambda: ops_handled_by(plant)

    def is_harmful(self, planted):
        """Return whether the fault reaches the loss, the running statistics or a gradient in an unwatched step."""
        with planted():
            loss = self.step()
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        is_finite = all(np.isfinite(each.numpy()).all() for each in [loss, *self.statistics, *gradients])
        self.reset()
        return not is_finite

    def fault_reported(self, planted):
        """Run a watched step, and return the fault that stopped it, if any."""
        fault = None
        with planted(), contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                with nanwatch.attach(self.model, bundle_limit=0):
                    self.step()
            except nanwatch.NonFiniteError as stop:
                fault = stop.fault
        self.reset()
        return fault


def outcome_of(fault, site, phase, is_harmful):
    """Compare a report with the truth. A fault that is planted in forward may do its harm only in backward."""
    if not is_harmful:
        if fault is None:
            return "harmless"
        return "false alarm"
    if fault is None:
        return "missed"
    if (fault.op, fault.layer, fault.file, fault.line) == site.place and fault.phase in (phase, "backward"):
        return "exact"
    if fault.op is None and fault.verdict == "unknown":
        return "no op named"
    return "wrong op"


def trials(name, count):
    """Yield so many trials on one model, in forward and in backward by turns."""
    subject = Subject(name)
    random = np.random.RandomState(zlib.crc32(name.encode()))
    for number in range(count):
        phase = PHASES[number % len(PHASES)]
        site, planted = subject.draw_fault(random, phase)
        is_harmful = subject.is_harmful(planted)
        fault = subject.fault_reported(planted)
        yield Trial(subject, site, planted, is_harmful, outcome_of(fault, site, phase, is_harmful), fault)

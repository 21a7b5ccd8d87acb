"""Times the kernel on PyTorch tensors: against the card's bandwidth and PyTorch's fused check, and in a ResNet-50.

The ResNet-50 is a stand-in. It makes the launches that a watch makes, but none of a watch's other work on the host.
"""

import contextlib
import functools
import itertools

import numpy as np
import torch
import torchvision

from benchmarks.timing import interleave, print_overheads, spread
from nanwatch.core.arrays import F16, F32
from nanwatch.scan.launcher import Launcher, counters, pack_copies, pack_scans

LEVELS = ("step", "layer")


def new_launcher():
    return Launcher(0, lambda: 0)


def device_seconds(variants, rounds=30):
    """Time each variant on the card. The card is kept busy first, so that the launches themselves are not timed."""
    seconds = {name: [] for name in variants}
    for _ in range(rounds + 2):
        for name, run in variants.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(3_000_000)
            start.record()
            run()
            end.record()
            end.synchronize()
            seconds[name].append(start.elapsed_time(end) / 1e3)
    return {name: np.array(values[2:]) for name, values in seconds.items()}


@functools.lru_cache(maxsize=None)
def table(sizes, kind):
    """Return the table for a scan, or without a kind that for a copy."""
    if kind is None:
        return pack_copies(sizes)
    return pack_scans(sizes, [kind] * len(sizes))


def layout(tensors, kind=None):
    """Return the tensors' table and their addresses."""
    sizes = [tensor.nbytes for tensor in tensors]
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return table(tuple(sizes), kind), addresses


def scan(launcher, tensors, first=0, kind=F32):
    if len(tensors) > 1:
        launcher.scan_table(*layout(tensors, kind), first)
    else:
        launcher.scan(first, tensors[0].data_ptr(), tensors[0].numel(), kind)


def bandwidth(dtype, kind):
    data = torch.randn(2**30 // dtype.itemsize, device="cuda", dtype=dtype)
    launcher = new_launcher()
    copy = torch.empty_like(data)
    peers = {"sum": data.view(torch.float32).sum, "copy": lambda: copy.copy_(data)}
    seconds = device_seconds({"scan": lambda: scan(launcher, [data], kind=kind), **peers})
    best = np.minimum(seconds["sum"], seconds["copy"] / 2)
    print(
        f"1 GiB of {dtype}: {np.median(seconds['scan']) * 1e3:.3f} ms, {spread(best / seconds['scan'] * 100, '%')}"
        f" of the best measured bandwidth ({2**30 / np.median(best) / 1e12:.2f} TB/s)"
    )


def gradients(model):
    tensors = [torch.randn_like(parameter) for parameter in model.parameters()]
    launcher = new_launcher()
    found = torch.zeros(1, device="cuda")
    one = torch.ones(1, device="cuda")
    variants = {
        "scan": lambda: scan(launcher, tensors),
        "torch": lambda: torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, one),
    }
    counters.clear()
    variants["scan"]()
    launches = counters["launches"]
    seconds = device_seconds(variants)
    print(
        f"{len(tensors)} gradients: {launches} launch, {np.median(seconds['scan']) * 1e3:.3f} ms on the device,"
        f" {spread(seconds['torch'] / seconds['scan'], ' times', 2)} as fast as PyTorch's fused check"
    )


class StandIn:
    """Trains a model, and makes the launches that a watch would make."""

    def __init__(self, model, updates, reads_loss):
        self.model = model
        self.level = None
        self.updates = updates
        self.reads_loss = reads_loss
        self.scanner = new_launcher()
        self.weights = new_launcher()
        self.parameters = list(model.parameters())
        self.state = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        self.saved = torch.empty(sum(buffer.numel() for buffer in self.state), device="cuda")
        self.optimizer = torch.optim.SGD(self.parameters, 1e-4, momentum=0.9)
        self.images = torch.randn(64, 3, 224, 224, device="cuda")
        self.labels = torch.randint(1000, (64,), device="cuda")
        self.count = 0
        self.deferred = None

    @contextlib.contextmanager
    def watching(self, level):
        kinds = (torch.nn.Conv2d, torch.nn.BatchNorm2d, torch.nn.AdaptiveAvgPool2d, torch.nn.Linear)
        scanned = [layer for layer in self.model.modules() if isinstance(layer, kinds) and level == "layer"]
        hooks = [layer.register_forward_hook(self.after_layer) for layer in scanned]
        self.level = level
        yield
        self.level = None
        for hook in hooks:
            hook.remove()

    def after_layer(self, layer, inputs, output):
        """As in a watch, a convolution's output is read only if that of its BatchNorm is non-finite."""
        if isinstance(layer, torch.nn.Conv2d):
            self.deferred = (self.count, output.data_ptr(), output.numel(), F32, True)
        else:
            scan(self.scanner, [output], self.count)
            if self.deferred:
                self.scanner.add(*self.deferred)
            self.deferred = None
        self.count += 1

    def step(self):
        if self.level in LEVELS:
            self.scanner.gather(*layout(self.state), self.saved.data_ptr())
        loss = torch.nn.functional.cross_entropy(self.model(self.images), self.labels)
        loss.backward()
        if self.level == "a bare wait":
            loss.item()
        elif self.level:
            checked = [loss, *self.state, *(parameter.grad for parameter in self.parameters)]
            scan(self.scanner, checked, self.count)
            self.scanner.request(self.count + len(checked))
            assert not self.scanner.collect()[2]
            assert not self.weights.collect()[2]
            self.count = 0
        if self.updates:
            self.optimizer.step()
        if self.level in LEVELS:
            scan(self.weights, self.parameters)
            self.weights.request(len(self.parameters))
        for parameter in self.parameters:
            parameter.grad = None
        if self.reads_loss:
            loss.item()


def main():
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    bandwidth(torch.float32, F32)
    bandwidth(torch.float16, F16)
    model = torchvision.models.resnet50().cuda()
    gradients(model)
    for updates, reads_loss in itertools.product((False, True), repeat=2):
        stand_in = StandIn(model, updates, reads_loss)
        variants = {
            "plain": contextlib.nullcontext,
            **{level: functools.partial(stand_in.watching, level) for level in ("a bare wait", *LEVELS)},
        }
        work = "forward, backward"
        if updates:
            work += ", update"
        if reads_loss:
            work += ", a read of the loss"
        seconds = interleave(variants, stand_in.step, 11, 8, 2, torch.cuda.synchronize)
        print_overheads(f"ResNet-50, batch 64, {work} (stand-in)", seconds)

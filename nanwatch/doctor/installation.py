"""What can be said about the installation at once. `attach` runs this part too."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
from pathlib import Path

import numpy as np
import paddle

from ..core.arrays import Array
from ..framework import execution_state, tensors
from ..messages import say
from ..native import core_in_use
from ..report.notices import warn
from ..scan import driver
from ..version import __version__
from .fatbin import Architectures, architectures_in
from .findings import Finding, Machine, assess

_VARIABLES = re.compile(r"FLAGS_\w+|CUDA_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE|CUSTOM_DEVICE_ROOT|OMP_NUM_THREADS")
_FLAGS = (
    "FLAGS_cudnn_deterministic",
    "FLAGS_use_stride_kernel",
    "FLAGS_check_nan_inf",
    "FLAGS_enable_api_kernel_fallback",
)


@functools.lru_cache(maxsize=None)
def _wheel_architectures() -> Architectures | None:
    root = Path(paddle.__file__).parent
    patterns = ("libs/libphi*.so", "base/libpaddle.so", "libs/phi*.dll", "base/libpaddle.pyd")
    return architectures_in(library for pattern in patterns for library in sorted(root.glob(pattern)))


def _allows_tf32(library: str) -> bool:
    """Only recent versions have these flags."""
    flag = f"FLAGS_{library}_allow_tf32"
    try:
        return bool(paddle.get_flags(flag)[flag])
    except ValueError:
        return True


def _paddle_wheels() -> list[str]:
    """Read from folder names: asking importlib.metadata would open every installed package."""
    wheels: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names = (re.fullmatch(r"(paddlepaddle\w*)-(.+)\.dist-info", name) for name in os.listdir(folder or "."))
            wheels.update(f"{match[1].replace('_', '-')} {match[2]}" for match in names if match)
    return sorted(wheels)


def _version(text: object) -> tuple[int, int] | None:
    match = re.match(r"(\d+)\.(\d+)", str(text))
    return (int(match[1]), int(match[2])) if match else None


@functools.lru_cache(maxsize=None)
def machine(device: str) -> Machine:
    found = Machine(device, wheels=_paddle_wheels(), tf32_override=os.environ.get("NVIDIA_TF32_OVERRIDE"))
    if paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm():
        found.built_cuda, found.built_cudnn = _version(paddle.version.cuda()), _version(paddle.version.cudnn())
    if device.startswith("gpu:") and found.built_cuda:
        with contextlib.suppress(driver.CudaError):
            found.driver_cuda = driver.cuda_version()
            found.card, found.card_architecture = driver.card(int(device[4:]))
        with contextlib.suppress(OSError):
            release = re.search(r"\s(\d+\.\d+[\d.]*)\s", Path("/proc/driver/nvidia/version").read_text())
            found.driver = release and release[1]
        with contextlib.suppress(Exception):
            number = paddle.get_cudnn_version()
            found.cudnn = (
                (number // 10000, number % 10000 // 100) if number >= 90000 else (number // 1000, number % 1000 // 100)
            )
        found.architectures = _wheel_architectures()
        users = {"matmul": "cublas", "convolution": "cudnn"}
        found.tf32_ops = tuple(op for op, library in users.items() if _allows_tf32(library))
    return found


def environment(device: str) -> dict[str, str]:
    """What is worth comparing between two machines. It holds no variable that could be a secret."""
    facts = {
        "paddle": paddle.__version__,
        "nanwatch": __version__,
        "core": core_in_use(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        **machine(device).facts(),
    }
    for flag in _FLAGS:
        with contextlib.suppress(ValueError):
            facts[flag] = str(paddle.get_flags(flag)[flag])
    return {
        **{name: value for name, value in sorted(os.environ.items()) if value and _VARIABLES.fullmatch(name)},
        **facts,
    }


def findings(device: str) -> list[Finding]:
    return assess(machine(device))


def instant_findings(device: str) -> list[str]:
    return [f"{finding.text} {finding.advice}" for finding in findings(device) if finding.is_problem]


def _kernels_run(device: str) -> bool:
    values = np.arange(1, 65, dtype="float32")
    try:
        with execution_state.modes(None, False):
            result = tensors.from_host(Array(values, "float32"), device) * 3.0
            return np.array_equal(result.numpy(), values * 3)
    except Exception:
        return False


@functools.lru_cache(maxsize=None)
def _card_problem(device: str) -> Finding | None:
    """The wheel's list of architectures raises the suspicion, and one small op settles it."""
    problem = next(
        (finding for finding in findings(device) if finding.topic == "architecture" and finding.is_problem), None
    )
    return None if problem is None or _kernels_run(device) else problem


def warn_if_card_unusable(device: str) -> None:
    problem = _card_problem(device) if device.startswith("gpu:") else None
    if problem:
        warn(say("card_unusable", problem=problem.text, advice=problem.advice))

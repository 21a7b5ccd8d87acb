"""Describes and checks the installation, in the ways that are quick enough for `attach` to use too."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re

import numpy as np
import paddle

from ..core.arrays import Array
from ..framework import execution_state, tensors
from ..messages import say
from ..native import core_in_use
from ..report.notices import warn
from ..version import __version__
from .findings import InstallationFinding, assess
from .machine import is_gpu, read_machine

# Only these environment variables are reported. Any other could hold a secret.
_VARIABLES = re.compile(r"FLAGS_\w+|CUDA_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE|CUSTOM_DEVICE_ROOT|OMP_NUM_THREADS")
_FLAGS = (
    "FLAGS_cudnn_deterministic",
    "FLAGS_use_stride_kernel",
    "FLAGS_check_nan_inf",
    "FLAGS_enable_api_kernel_fallback",
)


def environment(device: str) -> dict[str, str]:
    """Return the versions and settings that are worth comparing between two machines."""
    facts = {
        "paddle": paddle.__version__,
        "nanwatch": __version__,
        "core": core_in_use(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        **read_machine(device).facts(),
    }
    for flag in _FLAGS:
        with contextlib.suppress(ValueError):  # this Paddle does not have the flag
            facts[flag] = str(paddle.get_flags(flag)[flag])
    variables = {name: value for name, value in sorted(os.environ.items()) if value and _VARIABLES.fullmatch(name)}
    return {**variables, **facts}


def findings_for(device: str) -> list[InstallationFinding]:
    """Return the problems and notes that can be found without running an op."""
    return assess(read_machine(device))


def installation_problems(device: str) -> list[str]:
    """Return the problems that can be found without running an op, each as text with its advice."""
    return [f"{finding.text} {finding.advice}" for finding in findings_for(device) if finding.is_problem]


def warn_if_card_unusable(device: str) -> None:
    """Warn if the device is a GPU that the wheel has no kernels for."""
    if not is_gpu(device):
        return
    problem = _card_problem(device)
    if problem is not None:
        warn(say("card_unusable", problem=problem.text, advice=problem.advice))


@functools.lru_cache(maxsize=None)
def _card_problem(device: str) -> InstallationFinding | None:
    """Return the finding that the wheel has no kernels for the card, but only if a small op confirms it."""
    for finding in findings_for(device):
        if finding.topic == "architecture" and finding.is_problem and not _can_run_kernels(device):
            return finding
    return None


def _can_run_kernels(device: str) -> bool:
    """Return whether one multiplication gives the right result on the device."""
    values = np.arange(1, 65, dtype="float32")
    try:
        with execution_state.modes(amp=None, gradients=False):
            result = tensors.from_host(Array(values, "float32"), device) * 3.0
            return np.array_equal(result.numpy(), values * 3)
    except Exception:
        return False

"""Reads the facts of the installation from Paddle, the driver and the file system. It runs no op."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
from pathlib import Path

import paddle

from ..scan import driver
from .fatbin import Architectures, architectures_in
from .findings import Machine, Version

_GPU_PREFIX = "gpu:"
_WHEEL_FOLDER = re.compile(r"(?P<name>paddlepaddle\w*)-(?P<version>.+)\.dist-info")
_KERNEL_LIBRARIES = ("libs/libphi*.so", "base/libpaddle.so", "libs/phi*.dll", "base/libpaddle.pyd")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_TF32_LIBRARIES = {"matmul": "cublas", "convolution": "cudnn"}  # the library that runs each kind of op
_FIRST_CUDNN_9 = 90000


def is_gpu(device: str) -> bool:
    return device.startswith(_GPU_PREFIX)


@functools.lru_cache(maxsize=None)
def read_machine(device: str) -> Machine:
    """Collect the facts of the installation, and those of the device if it is an NVIDIA GPU."""
    built_cuda = None
    built_cudnn = None
    if paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm():
        built_cuda = _parse_version(paddle.version.cuda())
        built_cudnn = _parse_version(paddle.version.cudnn())
    machine = Machine(
        device,
        wheels=_paddle_wheels(),
        built_cuda=built_cuda,
        built_cudnn=built_cudnn,
        tf32_override=os.environ.get("NVIDIA_TF32_OVERRIDE"),
    )
    if is_gpu(device) and built_cuda is not None:
        return _with_gpu_facts(machine)
    return machine


def _with_gpu_facts(machine: Machine) -> Machine:
    """Return the machine with the facts of its card, its driver and its GPU libraries added."""
    driver_cuda = None
    card = None
    card_architecture = None
    with contextlib.suppress(driver.CudaError):
        driver_cuda = driver.cuda_version()
        card_index = int(machine.device[len(_GPU_PREFIX) :])
        card, card_architecture = driver.card(card_index)
    return dataclasses.replace(
        machine,
        card=card,
        card_architecture=card_architecture,
        driver_cuda=driver_cuda,
        driver=_driver_release(),
        cudnn=_loaded_cudnn(),
        architectures=_wheel_architectures(),
        tf32_ops=tuple(op for op, library in _TF32_LIBRARIES.items() if _allows_tf32(library)),
    )


def _paddle_wheels() -> list[str]:
    """List the installed Paddle wheels, each as "name version".

    This reads the names of folders, because importlib.metadata would open every installed package.
    """
    wheels = set()
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")  # an empty entry means the working directory
        except OSError:
            continue
        for name in names:
            match = _WHEEL_FOLDER.fullmatch(name)
            if match:
                package = match["name"].replace("_", "-")
                wheels.add(f"{package} {match['version']}")
    return sorted(wheels)


def _parse_version(text: object) -> Version | None:
    match = re.match(r"(\d+)\.(\d+)", str(text))
    if match is None:
        return None
    return int(match[1]), int(match[2])


def _driver_release() -> str | None:
    """Return the release of the NVIDIA driver, such as "535.104.05". Only Linux shows it."""
    try:
        text = _DRIVER_VERSION_FILE.read_text()
    except OSError:
        return None
    match = re.search(r"\s(\d+\.\d+[\d.]*)\s", text)
    if match is None:
        return None
    return match[1]


def _loaded_cudnn() -> Version | None:
    """Return the version of the cuDNN that Paddle has loaded, or None if asking fails in any way."""
    try:
        number = paddle.get_cudnn_version()
        if number >= _FIRST_CUDNN_9:  # 9.5.1 is 90501
            major, rest = divmod(number, 10000)
        else:  # 8.9.7 is 8907
            major, rest = divmod(number, 1000)
    except Exception:
        return None
    return major, rest // 100


@functools.lru_cache(maxsize=None)
def _wheel_architectures() -> Architectures | None:
    root = Path(paddle.__file__).parent
    libraries = []
    for pattern in _KERNEL_LIBRARIES:
        libraries.extend(sorted(root.glob(pattern)))
    return architectures_in(libraries)


def _allows_tf32(library: str) -> bool:
    """Return whether Paddle lets a library use TF32. Older versions have no flag for it, and always do."""
    flag = f"FLAGS_{library}_allow_tf32"
    try:
        return bool(paddle.get_flags(flag)[flag])
    except ValueError:
        return True

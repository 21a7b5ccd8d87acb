"""Finds the problems in the facts of an installation. It needs neither Paddle nor a GPU."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Iterator, Tuple

from ..errors import GPU_WHEELS
from .fatbin import Architectures

Version = Tuple[int, int]  # major and minor

# The first CUDA release that can compile for each architecture.
_FIRST_CUDA = {80: "11.0", 86: "11.1", 89: "11.8", 90: "11.8", 100: "12.8", 120: "12.8"}
_FIRST_TF32_ARCHITECTURE = 80
# From this major release on, an older minor one is no problem. Paddle's own wheels are built with 9.9, and install 9.5.
_FIRST_TOLERANT_CUDNN = 9


@dataclass
class InstallationFinding:
    """Holds one problem or note of `nanwatch doctor`. The names of the fields are the keys in its JSON."""

    topic: str
    is_problem: bool
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Machine:
    """Holds what is known of an installation and one of its devices. A fact that is not known is None."""

    device: str
    wheels: list[str] = field(default_factory=list)  # each Paddle wheel as "name version"
    card: str | None = None
    card_architecture: int | None = None
    architectures: Architectures | None = None  # those that the wheel has code for
    driver: str | None = None
    driver_cuda: Version | None = None  # the newest that the driver supports
    built_cuda: Version | None = None
    built_cudnn: Version | None = None
    cudnn: Version | None = None  # the one that is loaded
    tf32_override: str | None = None  # the value of NVIDIA_TF32_OVERRIDE
    tf32_ops: tuple[str, ...] = ("matmul", "convolution")  # those that Paddle's flags allow TF32 for

    def facts(self) -> dict[str, str]:
        """Return the known facts as text, under the names that the user sees."""
        gpu = None
        if self.card:
            gpu = f"{self.card} (sm_{self.card_architecture})"
        facts = {
            "device": self.device,
            "wheel": ", ".join(self.wheels),
            "gpu": gpu,
            "wheel architectures": self.architectures,
            "driver": self.driver,
            "driver cuda": _dotted(self.driver_cuda),
            "wheel cuda": _dotted(self.built_cuda),
            "wheel cudnn": _dotted(self.built_cudnn),
            "cudnn": _dotted(self.cudnn),
        }
        return {name: str(value) for name, value in facts.items() if value}


def assess(machine: Machine) -> list[InstallationFinding]:
    """Run every check on the facts. To add a check, write a function like those below and list it here."""
    findings: list[InstallationFinding] = []
    for check in (_check_wheels, _check_device, _check_architecture, _check_tf32, _check_driver, _check_cudnn):
        findings.extend(check(machine))
    return findings


def _check_wheels(machine: Machine) -> Iterator[InstallationFinding]:
    names = {wheel.split()[0] for wheel in machine.wheels}
    if len(names) > 1:
        text = f"Two Paddle wheels share one environment and overwrite each other's files: {', '.join(machine.wheels)}."
        advice = "Run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install one of them."
        yield InstallationFinding("wheels", is_problem=True, text=text, advice=advice)


def _check_device(machine: Machine) -> Iterator[InstallationFinding]:
    if machine.built_cuda and machine.device == "cpu":
        text = "This is the GPU wheel, but the CPU was checked."
        advice = "If a GPU should be in use, try nvidia-smi."
        yield InstallationFinding("device", is_problem=False, text=text, advice=advice)


def _check_architecture(machine: Machine) -> Iterator[InstallationFinding]:
    """Check that the wheel has code for the card."""
    card = machine.card_architecture
    in_wheel = machine.architectures
    if card is None:
        return
    if in_wheel is None:
        yield InstallationFinding(
            "architecture", is_problem=False, text="The wheel's GPU architectures could not be read."
        )
    elif in_wheel.can_drive(card):
        text = f"The wheel has kernels for the {machine.card} (sm_{card})."
        yield InstallationFinding("architecture", is_problem=False, text=text)
    else:
        text = f"This Paddle wheel has no kernels for the {machine.card} (sm_{card}): the wheel contains {in_wheel}."
        advice = f"Install a build for sm_{card} from {GPU_WHEELS}"
        cuda = _first_cuda_for(card)
        is_newer_than_wheel = card > max(in_wheel.machine_code, default=0)
        if cuda is not None and is_newer_than_wheel:
            advice += f", which requires CUDA {cuda} or later"
        yield InstallationFinding("architecture", is_problem=True, text=text, advice=f"{advice}.")


def _first_cuda_for(card: int) -> str | None:
    """Return the first CUDA release that can compile for a card, or None if the card is older than the table."""
    for architecture in sorted(_FIRST_CUDA, reverse=True):
        if architecture <= card:
            return _FIRST_CUDA[architecture]
    return None


def _check_tf32(machine: Machine) -> Iterator[InstallationFinding]:
    card = machine.card_architecture
    if card is None or card < _FIRST_TF32_ARCHITECTURE:
        return
    if machine.tf32_override != "0" and machine.tf32_ops:
        text = f"TF32 is allowed: float32 {' and '.join(machine.tf32_ops)} may keep only 10 bits of each input."
        advice = "Set NVIDIA_TF32_OVERRIDE=0 to match older cards and the CPU."
        yield InstallationFinding("tf32", is_problem=False, text=text, advice=advice)


def _check_driver(machine: Machine) -> Iterator[InstallationFinding]:
    """Check that the driver supports the CUDA release that the wheel was built for."""
    built = machine.built_cuda
    supported = machine.driver_cuda
    if built is None or supported is None or supported >= built:
        return
    text = f"The wheel was built for CUDA {_dotted(built)}, and the driver supports up to {_dotted(supported)}."
    advice = "Update the NVIDIA driver, or install a wheel for an older CUDA."
    is_older_major = supported[0] < built[0]  # within a major release, an older driver mostly works
    yield InstallationFinding("driver", is_problem=is_older_major, text=text, advice=advice)


def _check_cudnn(machine: Machine) -> Iterator[InstallationFinding]:
    """Check the loaded cuDNN against the one that the wheel was built with."""
    built = machine.built_cudnn
    loaded = machine.cudnn
    if built is None or loaded is None:
        return
    is_same_major = loaded[0] == built[0]
    is_older = loaded < built
    if is_same_major and not is_older:
        return
    text = f"The wheel was built with cuDNN {_dotted(built)}, and cuDNN {_dotted(loaded)} is loaded."
    if is_same_major and built[0] >= _FIRST_TOLERANT_CUDNN:
        yield InstallationFinding("cudnn", is_problem=False, text=text)
    else:
        variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
        advice = f"Put cuDNN {_dotted(built)} first on {variable}."
        yield InstallationFinding("cudnn", is_problem=is_older, text=text, advice=advice)


def _dotted(version: Version | None) -> str | None:
    if version is None:
        return None
    major, minor = version
    return f"{major}.{minor}"

"""Judges the facts of an installation."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Iterator

from ..errors import GPU_WHEELS
from .fatbin import Architectures

# The first CUDA release that can compile for each generation of card.
_FIRST_CUDA = {80: "11.0", 86: "11.1", 89: "11.8", 90: "11.8", 100: "12.8", 120: "12.8"}


@dataclass
class Finding:
    topic: str
    is_problem: bool
    text: str
    advice: str = ""


def _dotted(version: tuple[int, int] | None) -> str | None:
    return version and f"{version[0]}.{version[1]}"


@dataclass
class Machine:
    device: str
    wheels: list[str] = field(default_factory=list)
    card: str | None = None
    card_architecture: int | None = None
    architectures: Architectures | None = None
    driver: str | None = None
    driver_cuda: tuple[int, int] | None = None
    built_cuda: tuple[int, int] | None = None
    built_cudnn: tuple[int, int] | None = None
    cudnn: tuple[int, int] | None = None
    tf32_override: str | None = None
    tf32_ops: tuple[str, ...] = ("matmul", "convolution")  # those that Paddle's flags allow it for

    def facts(self) -> dict[str, str]:
        known = {
            "device": self.device,
            "wheel": ", ".join(self.wheels),
            "gpu": self.card and f"{self.card} (sm_{self.card_architecture})",
            "wheel architectures": self.architectures and str(self.architectures),
            "driver": self.driver,
            "driver cuda": _dotted(self.driver_cuda),
            "wheel cuda": _dotted(self.built_cuda),
            "wheel cudnn": _dotted(self.built_cudnn),
            "cudnn": _dotted(self.cudnn),
        }
        return {name: str(value) for name, value in known.items() if value}


def assess(machine: Machine) -> list[Finding]:
    return [*_wheels(machine), *_card(machine), *_libraries(machine)]


def _wheels(machine: Machine) -> Iterator[Finding]:
    if len({wheel.split()[0] for wheel in machine.wheels}) > 1:
        text = f"Two Paddle wheels share one environment and overwrite each other's files: {', '.join(machine.wheels)}."
        yield Finding(
            "wheels", True, text, "Run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install one of them."
        )
    if machine.built_cuda and machine.device == "cpu":
        yield Finding(
            "device",
            False,
            "This is the GPU wheel, but the CPU was checked.",
            "If a GPU should be in use, try nvidia-smi.",
        )


def _card(machine: Machine) -> Iterator[Finding]:
    card, held = machine.card_architecture, machine.architectures
    if card is None:
        return
    if held is None:
        yield Finding("architecture", False, "The wheel's GPU architectures could not be read.")
    elif held.can_drive(card):
        yield Finding("architecture", False, f"The wheel has kernels for the {machine.card} (sm_{card}).")
    else:
        cuda = next((release for first, release in sorted(_FIRST_CUDA.items(), reverse=True) if first <= card), None)
        needs = f", which takes CUDA {cuda} or later" if cuda and card > max(held.machine_code, default=0) else ""
        text = f"This Paddle wheel has no kernels for the {machine.card} (sm_{card}): it holds {held}."
        yield Finding("architecture", True, text, f"Install a build for sm_{card} from {GPU_WHEELS}{needs}.")
    if card >= 80 and machine.tf32_override != "0" and machine.tf32_ops:
        text = f"TF32 is allowed: float32 {' and '.join(machine.tf32_ops)} may keep only 10 bits of each input."
        yield Finding("tf32", False, text, "Set NVIDIA_TF32_OVERRIDE=0 to match older cards and the CPU.")


def _libraries(machine: Machine) -> Iterator[Finding]:
    built, driver = machine.built_cuda, machine.driver_cuda
    if built and driver and driver < built:  # within a major release, an older driver mostly works
        text = f"The wheel was built for CUDA {_dotted(built)}, and the driver supports up to {_dotted(driver)}."
        yield Finding(
            "driver", driver[0] < built[0], text, "Update the NVIDIA driver, or install a wheel for an older CUDA."
        )
    built, loaded = machine.built_cudnn, machine.cudnn
    if built and loaded and (loaded[0] != built[0] or loaded < built):
        text = f"The wheel was built with cuDNN {_dotted(built)}, and cuDNN {_dotted(loaded)} is loaded."
        if loaded[0] == built[0] >= 9:  # Paddle's own wheels are built with 9.9, and install 9.5
            yield Finding("cudnn", False, text)
        else:
            path = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
            yield Finding("cudnn", loaded < built, text, f"Put cuDNN {_dotted(built)} first on {path}.")

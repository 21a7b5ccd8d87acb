"""Compiles kernel.cu to the kernel.ptx that ships. Needs `pip install nvidia-cuda-nvrtc-cu11==11.8.89`."""

from __future__ import annotations

import ctypes
import importlib
import re
from pathlib import Path

HERE = Path(__file__).parent


def _load_nvrtc() -> ctypes.CDLL:
    libraries = Path(next(iter(importlib.import_module("nvidia.cuda_nvrtc").__path__)), "lib")
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.11*"))), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(next(libraries.glob("libnvrtc.so.11*"))))


def compile_ptx() -> str:
    nvrtc = _load_nvrtc()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), (HERE / "kernel.cu").read_bytes(), b"kernel.cu", 0, None, None)

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")):
        raise RuntimeError(fetch("ProgramLog"))
    # A driver refuses PTX that declares an ISA newer than itself. The kernels use nothing past ISA 6.0 (CUDA 9).
    return re.sub(r"^\.version \S+", ".version 6.0", fetch("PTX"), count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    (HERE / "kernel.ptx").write_text(compile_ptx())

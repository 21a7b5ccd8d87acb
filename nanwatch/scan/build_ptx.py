"""Compiles kernel.cu to the kernel.ptx that ships. Needs `pip install nvidia-cuda-nvrtc-cu11==11.8.89`."""

from __future__ import annotations

import ctypes
import importlib
import re
from pathlib import Path

HERE = Path(__file__).parent


def _load_nvrtc() -> ctypes.CDLL:
    """Load NVIDIA's runtime compiler from its wheel."""
    package = importlib.import_module("nvidia.cuda_nvrtc")
    libraries = Path(package.__path__[0], "lib")
    builtins = next(libraries.glob("libnvrtc-builtins.so.11*"))
    compiler = next(libraries.glob("libnvrtc.so.11*"))
    ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(compiler))


def _fetch_text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    """Return the program's "PTX" or its "ProgramLog"."""
    get_size = getattr(nvrtc, f"nvrtcGet{what}Size")
    get_text = getattr(nvrtc, f"nvrtcGet{what}")
    size = ctypes.c_size_t()
    get_size(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    get_text(program, text)
    return text.value.decode()


def compile_ptx() -> str:
    """Compile kernel.cu, and return the text of its PTX."""
    nvrtc = _load_nvrtc()
    source = (HERE / "kernel.cu").read_bytes()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status:
        raise RuntimeError(_fetch_text(nvrtc, program, "ProgramLog"))
    ptx = _fetch_text(nvrtc, program, "PTX")
    # A driver refuses PTX that declares an ISA newer than itself. The kernels use nothing past ISA 6.0 (CUDA 9).
    return re.sub(r"^\.version \S+", ".version 6.0", ptx, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    (HERE / "kernel.ptx").write_text(compile_ptx())

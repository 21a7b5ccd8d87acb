"""The compiled core, which setup.cfg cannot declare. Without a compiler the install goes on, and Python serves."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "nanwatch.native._compiled",
    sorted(glob("nanwatch/native/*.c")),
    depends=glob("nanwatch/native/*.h"),
    extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
    optional=True,
)
setup(ext_modules=[core])

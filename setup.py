"""Builds the C code. Everything else about the package is in pyproject.toml."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# On Linux the core shares libgomp, and so its threads, with torch. Apple's compiler has no OpenMP.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []


class BuildOnAllCores(build_ext):
    """setuptools compiles an extension's files one after another."""

    def build_extensions(self):
        compile_files = self.compiler.compile

        def side_by_side(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_files([source], **options), sources)
                return [each for (each,) in objects]

        self.compiler.compile = side_by_side
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildOnAllCores},
    ext_modules=[
        Extension(
            "moe_infinity.kernels._core",
            sources=sorted(glob("moe_infinity/csrc/**/*.c", recursive=True)),
            depends=sorted(glob("moe_infinity/csrc/**/*.h", recursive=True)),
            include_dirs=["moe_infinity/csrc"],
            extra_compile_args=[
                *([] if "-O" in os.environ.get("CFLAGS", "") else ["-O2"]),
                "-ftree-vectorize",
                "-g0",
                "-std=gnu11",
                "-ffp-contract=off",
                *OPENMP,
            ],
            extra_link_args=OPENMP,
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, the torch reference runs and says so
        ),
        Extension(
            "moe_server._preload",
            ["server/moe_server/preload.c"],
            py_limited_api=True,
            optional=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

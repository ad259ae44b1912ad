"""Drives the CMake build for pip."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_backend import jobs, target

ROOT = Path(__file__).parent.resolve()


def cmake(*arguments: str) -> None:
    # A traceback would push CMake's own message off the screen.
    if subprocess.run(["cmake", *arguments]).returncode:
        raise SystemExit("warpmax was not built; the reason is above")


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = ROOT / "python" if self.inplace else Path(self.build_lib).resolve()
        # An editable install keeps its objects, so that the next build is incremental.
        build = str(ROOT / "build" / "cmake" if self.inplace else self.build_temp)
        settings = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DWARPMAX_PYTHON_WITH_TORCH={';'.join(target.python_with_torch())}",
            f"-DWARPMAX_PACKAGE_DIR={package / 'warpmax'}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        parallel = str(jobs.count())
        # An earlier cache may name tools that pip has deleted with their build environment.
        cmake("--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", build, *settings)
        print(f"warpmax: building with {parallel} jobs", flush=True)
        cmake("--build", build, "--target", "_C", "-j", parallel)


setup(ext_modules=[Extension("warpmax._C", sources=[])], cmdclass={"build_ext": CMakeBuild})

"""Drives the CMake build for pip."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = ROOT / "python" if self.inplace else Path(self.build_lib).resolve()
        # An editable install keeps its objects, so that the next build is incremental.
        build = str(ROOT / "build" / "cmake" if self.inplace else self.build_temp)
        configure = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DWARPMAX_PACKAGE_DIR={package / 'warpmax'}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *configure], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "_C", "-j", jobs], check=True)


setup(ext_modules=[Extension("warpmax._C", sources=[])], cmdclass={"build_ext": CMakeBuild})

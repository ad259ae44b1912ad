"""The PEP 517 backend: setuptools', asking for PyTorch and nvcc only where they are missing."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from . import nvcc, target

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# The same as the package's dependency, so that pip brings one version to the build and the target.
TORCH = "torch>=2.11"


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *missing_requirements()]


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *missing_requirements()]


def missing_requirements() -> list[str]:
    from packaging.requirements import Requirement  # a build without isolation may not have it

    torch = target.installed_torch()
    if torch is None:
        # PyTorch pins the toolkit's version. The `==` makes pip choose PyTorch first; else it takes
        # the newest toolkit, and downloads every PyTorch in search of one that suits.
        return [f"{TORCH},==2.*", nvcc.PACKAGES] if nvcc.is_missing() else [TORCH]
    if not Requirement(TORCH).specifier.contains(torch.version, prereleases=True):
        raise SystemExit(
            f"warpmax needs {TORCH}, and will not replace the PyTorch {torch.version} in "
            f"{torch.root}. Upgrade it first: pip install --upgrade '{TORCH}'"
        )
    return nvcc.requirements(torch.cuda)

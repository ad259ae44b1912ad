"""Loads the compiled extension, once it is known to suit the installed PyTorch."""

import importlib
from typing import Any

import torch

from .rebuild import rebuild_advice


def _load() -> Any:
    try:
        built_for = importlib.import_module("warpmax._build_info").TORCH_VERSION
    except ModuleNotFoundError:
        raise ImportError(f"warpmax has not been built. {rebuild_advice()}") from None
    if built_for != str(torch.__version__):
        raise ImportError(
            f"warpmax was built for PyTorch {built_for}, but PyTorch {torch.__version__} is "
            f"installed. {rebuild_advice()}"
        )
    try:
        return importlib.import_module("warpmax._C")
    except ImportError as error:
        # Two builds of PyTorch can have one version, as conda's for the CPU and for CUDA do.
        raise ImportError(
            f"warpmax's extension does not load with this build of PyTorch {built_for}: {error}. "
            f"{rebuild_advice()}"
        ) from error


native = _load()

"""Loads the compiled extension, once it is known to suit the installed PyTorch."""

import importlib
from typing import Any

import torch

_REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir ."


def _load() -> Any:
    try:
        built_for = importlib.import_module("warpmax._build_info").TORCH_VERSION
    except ModuleNotFoundError:
        raise ImportError(f"warpmax has not been built. In its checkout, run: {_REBUILD}") from None
    if built_for != str(torch.__version__):
        raise ImportError(
            f"warpmax was built for PyTorch {built_for}, but PyTorch {torch.__version__} is "
            f"installed. In warpmax's checkout, run: {_REBUILD}"
        )
    return importlib.import_module("warpmax._C")


native = _load()

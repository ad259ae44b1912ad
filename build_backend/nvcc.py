"""Decides whether nvcc must come from PyPI. Run as a module, it prints what to install."""

import os
import re
import shutil

from . import gpu, target

PACKAGES = "cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]"


def requirements(cuda: str) -> list[str]:
    """NVIDIA's packages for PyTorch's version of CUDA, if they are needed and would work."""
    return [f"{PACKAGES}=={cuda}.*"] if cuda.startswith("13.") and is_missing() else []


def is_missing() -> bool:
    """Whether CUDA kernels are wanted, and there is no nvcc for them."""
    if _cmake_args_match(r"WARPMAX_CUDA(:BOOL)?=(OFF|NO|N|FALSE|0)\b") or _has_nvcc():
        return False
    return bool(os.environ.get("TORCH_CUDA_ARCH_LIST")) or gpu.is_present()


def _has_nvcc() -> bool:
    """Looks where cmake/nvcc.cmake does, which judges what is found."""
    if os.environ.get("CUDACXX") or _cmake_args_match("(CMAKE_CUDA_COMPILER|WARPMAX_NVCC)[:=]"):
        return True
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    return any(map(shutil.which, ["nvcc", *(f"{root}/bin/nvcc" for root in toolkits if root)]))


def _cmake_args_match(pattern: str) -> bool:
    return bool(re.search(rf"-D\s*{pattern}", os.environ.get("CMAKE_ARGS", ""), re.IGNORECASE))


if __name__ == "__main__":
    torch = target.installed_torch()
    print(*requirements(torch.cuda if torch else ""))

"""`python -m warpmax`: what is installed, which kernels it will use here, and whether they work."""

import importlib
import platform
import sys
from pathlib import Path

import torch

from . import __version__
from ._diagnostics import kernels, self_check
from ._ops.rebuild import rebuild_advice


def main() -> int:
    """The exit status: 1 if a self-check fails."""
    build = importlib.import_module("warpmax._build_info")
    architectures = build.ARCHITECTURES.split()
    _row("warpmax", f"{__version__} in {Path(__file__).parent}")
    _row("Python", platform.python_version())
    _row("PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    _row("nvcc", build.NVCC_VERSION or "none")
    _row("architectures", build.ARCHITECTURES or "none; this build is CPU-only")

    print()
    _row("cpu", platform.machine())
    # The kernels exist for these two, and otherwise for the compiler's baseline.
    capability = torch.backends.cpu.get_cpu_capability()
    _row("  kernels", capability if capability in ("AVX2", "AVX512") else "baseline")
    passed = [_check("cpu")]

    if torch.cuda.is_available():
        passed += [_report_gpu(index, architectures) for index in range(torch.cuda.device_count())]
    else:
        print()
        _row("cuda", "PyTorch sees no GPU")
    return 0 if all(passed) else 1


def _report_gpu(index: int, architectures: list[str]) -> bool:
    gpu = torch.cuda.get_device_capability(index)
    capability = f"{gpu[0]}.{gpu[1]}"
    print()
    _row(f"cuda:{index}", f"{torch.cuda.get_device_name(index)}, compute capability {capability}")
    if gpu < (8, 0):
        _row("  kernels", "none; they need compute capability 8.0")
        return True
    code = kernels.gpu_code(architectures, gpu)
    if code is None:
        _row("  kernels", f"none; this build lacks {capability}. {rebuild_advice()}")
        return True
    _row("  kernels", code)
    _row("  attention", kernels.half_attention_kernel(architectures, gpu))
    return _check(f"cuda:{index}")


def _check(device: str) -> bool:
    # Autograd's thread for a GPU aborts the process if it still frees tensors when Python exits.
    with torch.autograd.set_multithreading_enabled(False):
        failures = list(self_check.failures(device))
    _row("  self-check", "FAILED" if failures else "passed")
    for failure in failures:
        print(f"    {failure}")
    return not failures


def _row(name: str, value: str) -> None:
    print(f"{name:<15}{value}", flush=True)


if __name__ == "__main__":
    sys.exit(main())

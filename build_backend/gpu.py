"""Says whether there is a GPU. Run as a module, it prints the CMake setting that fits."""

import ctypes


def is_present() -> bool:
    """Asks the driver, as there may be no PyTorch yet. cuInit fails if no GPU is visible."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


if __name__ == "__main__":
    print(f"-DWARPMAX_CUDA={'ON' if is_present() else 'OFF'}")

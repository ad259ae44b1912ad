# Tells the Python package what it was built for.
string(JOIN " " architectures ${WARPMAX_ARCHITECTURES})
file(CONFIGURE OUTPUT "${WARPMAX_PACKAGE_DIR}/_build_info.py" CONTENT [=[
"""Written by the build."""

TORCH_VERSION = "@TORCH_VERSION@"
NVCC_VERSION = "@CMAKE_CUDA_COMPILER_VERSION@"
ARCHITECTURES = "@architectures@"
WITH_CUDA = bool(ARCHITECTURES)
]=] @ONLY)

#!/usr/bin/env bash
# Builds the host code with AddressSanitizer and UBSan in build/host-sanitizers, and tests it.
#   extension  the CPU kernels and the ops, under pytest, on each instruction set
#   c-api      the C API's argument checks and the launch plans, under GoogleTest; needs nvcc
# With no argument it does both. Python, CMake and Ninja come from the PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=$PWD/build/host-sanitizers
flags='-O1 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined,float-cast-overflow'
flags+=' -fno-sanitize-recover=all'
export CXX=g++ UBSAN_OPTIONS=print_stacktrace=1

compile() {
  local part=$1 target=$2
  shift 2
  cmake -G Ninja -B "$build/$part" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$flags" "$@"
  cmake --build "$build/$part" --target "$target" -j "$(python -m build_backend.jobs)"
}

# Python is not instrumented, so the runtime must be loaded first, and the C++ library with it for
# exceptions to work. Python frees little at exit, which would count as leaks.
instrumented_pytest() {
  LD_PRELOAD="$($CXX -print-file-name=libasan.so) $($CXX -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$build/python \
    python -m pytest --quiet --capture=sys -m 'not cuda' "$@"
}

extension() {
  # A copy of the package, so that the ordinary build's extension stays in place.
  mkdir -p "$build/python"
  tar --create --directory python --exclude '_C.*' --exclude _build_info.py . |
    tar --extract --directory "$build/python"
  compile extension _C -DWARPMAX_CUDA=OFF -DPython_EXECUTABLE="$(command -v python)" \
    -DWARPMAX_PACKAGE_DIR="$build/python/warpmax"

  instrumented_pytest tests/softmax/test_softmax_{errors,hard_inputs,in_place}.py \
    tests/softmax/test_log_softmax.py tests/loss/test_loss_{errors,in_place,parity}.py \
    tests/attention/test_attention_{errors,varlen}.py tests/integrations/test_raw.py \
    tests/distributed/test_split_merges.py tests/reliability/test_{corrupt_offsets,random_cases}.py
  for capability in avx2 default; do
    ATEN_CPU_CAPABILITY=$capability instrumented_pytest tests/reliability/test_random_cases.py
  done
}

c-api() {
  compile c-api warpmax_tests -DWARPMAX_PYTHON=OFF -DWARPMAX_TESTS=ON
  # CUDA's driver maps memory where AddressSanitizer would keep a gap.
  ASAN_OPTIONS=protect_shadow_gap=0 "$build/c-api/tests/cpp/warpmax_tests" --gtest_brief=1
}

[ $# -gt 0 ] || set -- extension c-api
for part in "$@"; do
  case $part in
    extension | c-api) "$part" ;;
    *) echo "got $part; the parts are extension and c-api" >&2 && exit 2 ;;
  esac
done

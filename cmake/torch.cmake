# The PyTorch that Python_EXECUTABLE imports, as the target torch_cpu_api and TORCH_* variables.
# find_package(Torch) is avoided because it overwrites the CUDA architecture list.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -W ignore -c [=[
import torch
gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
gpu_list = " ".join(f"{major}.{minor}" for major, minor in sorted(gpus))
print(torch.__path__[0], torch.__version__, torch.version.cuda or "", gpu_list, sep=";", end="")
]=]
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install PyTorch 2.11 or later, "
                      "then build with: pip install --no-build-isolation .")
endif()
list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CUDA_VERSION TORCH_VISIBLE_GPUS)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "warpmax needs PyTorch 2.11 or later, and found ${TORCH_VERSION}")
endif()
message(STATUS "warpmax: PyTorch ${TORCH_VERSION}")

# Another PyTorch in the same place must rebuild everything, whatever its files' dates.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
string(MAKE_C_IDENTIFIER "WARPMAX_FOR_TORCH_${TORCH_VERSION}" torch_marker)

add_library(torch_cpu_api INTERFACE IMPORTED)
target_include_directories(torch_cpu_api INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_compile_definitions(torch_cpu_api INTERFACE ${torch_marker})
# GCC 12 raises these falsely in c10::SmallVector and in the AVX-512 intrinsics behind at::vec.
target_compile_options(torch_cpu_api INTERFACE
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
target_link_directories(torch_cpu_api INTERFACE "${TORCH_ROOT}/lib")
target_link_libraries(torch_cpu_api INTERFACE c10 torch_cpu)

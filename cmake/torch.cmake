# The PyTorch that Python_EXECUTABLE imports, as the target torch_cpu_api and TORCH_* variables.
# find_package(Torch) is avoided because it overwrites the CUDA architecture list.
if(NOT WARPMAX_PYTHON_WITH_TORCH)  # setup.py's way out of pip's isolation
  set(WARPMAX_PYTHON_WITH_TORCH "${Python_EXECUTABLE}")
endif()
execute_process(
  COMMAND ${WARPMAX_PYTHON_WITH_TORCH} "${CMAKE_CURRENT_LIST_DIR}/torch_facts.py"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0 OR torch_facts MATCHES "^{}")
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install PyTorch 2.11 or later.")
endif()
string(JSON TORCH_ROOT GET "${torch_facts}" root)
string(JSON TORCH_VERSION GET "${torch_facts}" version)
string(JSON TORCH_CUDA_VERSION GET "${torch_facts}" cuda)
string(JSON TORCH_INCLUDES GET "${torch_facts}" includes)
string(JSON TORCH_VISIBLE_GPUS GET "${torch_facts}" gpus)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "warpmax needs PyTorch 2.11 or later, and found ${TORCH_VERSION}")
endif()
message(STATUS "warpmax: PyTorch ${TORCH_VERSION} in ${TORCH_ROOT}")

# Another PyTorch in the same place must rebuild everything, whatever its files' dates.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
string(MAKE_C_IDENTIFIER "WARPMAX_FOR_TORCH_${TORCH_VERSION}" torch_marker)

add_library(torch_cpu_api INTERFACE IMPORTED)
target_include_directories(torch_cpu_api INTERFACE ${TORCH_INCLUDES})
target_compile_definitions(torch_cpu_api INTERFACE ${torch_marker})
# GCC 12 raises these falsely in c10::SmallVector and in the AVX-512 intrinsics behind at::vec.
target_compile_options(torch_cpu_api INTERFACE
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
target_link_directories(torch_cpu_api INTERFACE "${TORCH_ROOT}/lib")
target_link_libraries(torch_cpu_api INTERFACE c10 torch_cpu)

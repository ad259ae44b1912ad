# Sets WARPMAX_WITH_CUDA and, if so, WARPMAX_ARCHITECTURES, and enables CUDA for those.
include("${CMAKE_CURRENT_LIST_DIR}/architectures.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/nvcc.cmake")

set(WARPMAX_WITH_CUDA OFF)
if(NOT WARPMAX_CUDA)
  message(STATUS "warpmax: this build is CPU-only, because WARPMAX_CUDA is off")
  return()
elseif(WARPMAX_PYTHON AND NOT TORCH_CUDA_VERSION)
  message(STATUS "warpmax: this build is CPU-only, because this PyTorch is")
  return()
endif()
warpmax_find_nvcc(nvcc)
if(NOT nvcc)
  message(STATUS "warpmax: this build is CPU-only, because nvcc was not found")
  return()
endif()
warpmax_choose_architectures(WARPMAX_ARCHITECTURES "${TORCH_VISIBLE_GPUS}")
if(NOT WARPMAX_ARCHITECTURES)
  message(STATUS "warpmax: this build is CPU-only, because no architecture is left")
  return()
endif()
warpmax_cmake_architectures(CMAKE_CUDA_ARCHITECTURES "${WARPMAX_ARCHITECTURES}")
message(STATUS "warpmax: CUDA architectures ${CMAKE_CUDA_ARCHITECTURES}, with ${nvcc}")

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

# NVIDIA's PyPI packages lack the link libcudart.so, which is the name that CMake looks for.
cmake_path(SET libraries NORMALIZE "${nvcc}/../../lib")
if(EXISTS "${libraries}/libcudart.so.13" AND NOT EXISTS "${libraries}/libcudart.so")
  set(CUDA_CUDART "${libraries}/libcudart.so.13" CACHE FILEPATH "")
  set(CUDA_cudart_LIBRARY "${CUDA_CUDART}" CACHE FILEPATH "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # the targets link CUDA::cudart themselves
endif()

enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know the option
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 13 REQUIRED)
set(WARPMAX_WITH_CUDA ON)

# For `cmake -C`, so that a project which links libwarpmax finds this toolkit, also one from PyPI.
file(CONFIGURE OUTPUT toolkit.cmake CONTENT [=[
set(CUDAToolkit_NVCC_EXECUTABLE "@CUDAToolkit_NVCC_EXECUTABLE@" CACHE FILEPATH "")
set(CUDA_CUDART "@CUDA_cudart_LIBRARY@" CACHE FILEPATH "")
set(CUDA_cudart_LIBRARY "@CUDA_cudart_LIBRARY@" CACHE FILEPATH "")
]=] @ONLY)

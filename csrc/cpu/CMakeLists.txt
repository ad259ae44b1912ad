find_package(OpenMP REQUIRED COMPONENTS CXX)  # at::parallel_for is inline, and serial without it

add_library(warpmax_cpu STATIC attention/entry.cpp attention/matrix.cpp softmax/entry.cpp)
target_include_directories(warpmax_cpu PUBLIC ..)
target_link_libraries(warpmax_cpu PUBLIC warpmax_headers torch_cpu_api OpenMP::OpenMP_CXX)

# The baseline comes first, so that the linker takes shared inline functions from it.
set(capabilities DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND capabilities AVX2 AVX512)
  set(DEFAULT_flags -O1)  # few such CPUs are left, and unrolling its scalar loops takes long
endif()
set(AVX2_flags -mavx2 -mfma -mf16c)
set(AVX512_flags ${AVX2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512)

foreach(capability IN LISTS capabilities)
  set(kernels warpmax_cpu_${capability})
  add_library(${kernels} OBJECT attention/kernels.cpp softmax/kernels.cpp)
  target_include_directories(${kernels} PRIVATE ..)
  target_compile_definitions(${kernels} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(${kernels} PRIVATE -Wno-psabi ${${capability}_flags})
  target_link_libraries(${kernels} PRIVATE warpmax_headers torch_cpu_api)
  target_sources(warpmax_cpu PRIVATE $<TARGET_OBJECTS:${kernels}>)
endforeach()

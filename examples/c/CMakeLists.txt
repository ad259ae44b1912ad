cmake_minimum_required(VERSION 3.25)
project(warpmax_example LANGUAGES C)

find_package(warpmax REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(attention attention.c)
set_target_properties(attention PROPERTIES C_STANDARD 99)
target_link_libraries(attention PRIVATE warpmax::warpmax CUDA::cudart)

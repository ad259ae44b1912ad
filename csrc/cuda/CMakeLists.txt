# wgmma exists only in sm_90a, so those kernels are compiled for it alone. They take longest, so
# they come first.
set(hopper ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER hopper INCLUDE REGEX "^90")
if(hopper)
  add_library(warpmax_sm90 OBJECT attention/tensor_maps.cpp)
  set_target_properties(warpmax_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
endif()

# Not an archive, whose files Ninja would start before all others.
add_library(warpmax_cuda OBJECT)
set(targets warpmax_cuda)
if(hopper)
  target_sources(warpmax_cuda INTERFACE $<TARGET_OBJECTS:warpmax_sm90>)
  target_compile_definitions(warpmax_cuda PRIVATE WARPMAX_WITH_SM90)
  target_compile_definitions(warpmax_sm90 PRIVATE WARPMAX_WITH_SM90)
  list(APPEND targets warpmax_sm90)
endif()

# In this form a file's own level overrides it.
string(REPLACE "-O3" "-Xcompiler=-O3" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

# Fills in a template with the caller's variables. A tuned instance must not spill registers.
function(add_instance target template name tuned)
  string(REPLACE "__" "" name "${name}")
  set(file "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu")
  configure_file("${template}" "${file}" @ONLY)
  target_sources(${target} PRIVATE "${file}")
  set(options -Xcompiler=-O1)  # the host's part is only launch stubs, and there are many
  if(WARPMAX_STRICT AND tuned)
    list(APPEND options -Xptxas=--warn-on-spills,--warning-as-error)
  endif()
  set_source_files_properties("${file}" PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Each file costs nvcc two seconds before its first kernel, so they are few. Ninja starts a target's
# files in the order given, so the slowest come first.
set(half_types __half __nv_bfloat16)
set(IS_HALF 1)
foreach(X IN LISTS half_types)
  add_instance(warpmax_cuda softmax/instance.cu.in softmax_${X} ON)
endforeach()
foreach(T IN LISTS half_types)
  add_instance(warpmax_cuda attention/sm80.cu.in attention_sm80_${T} ON)
endforeach()
foreach(X IN LISTS half_types)
  add_instance(warpmax_cuda softmax/staged_and_tokens.cu.in staged_and_tokens_${X} ON)
endforeach()
set(IS_HALF 0)
foreach(X IN ITEMS float double)
  string(COMPARE NOTEQUAL "${X}" double tuned)
  add_instance(warpmax_cuda softmax/instance.cu.in softmax_${X} ${tuned})
  add_instance(warpmax_cuda softmax/staged_and_tokens.cu.in staged_and_tokens_${X} ${tuned})
endforeach()

# For 8.0 the largest of these spill a few registers.
string(COMPARE EQUAL "${hopper}" "${CMAKE_CUDA_ARCHITECTURES}" only_hopper)
add_instance(warpmax_cuda attention/fp32.cu.in attention_fp32 ${only_hopper})
foreach(T IN LISTS half_types)
  add_instance(warpmax_cuda attention/chunked.cu.in attention_chunked_${T} ON)
  add_instance(warpmax_cuda attention/short.cu.in attention_short_${T} ON)
  set(KERNEL kSm80)
  add_instance(warpmax_cuda attention/tangents.cu.in attention_tangents_sm80_${T} ON)
  if(hopper)
    add_instance(warpmax_sm90 attention/chunked_sm90.cu.in attention_chunked_sm90_${T} ON)
    set(KERNEL kSm90)
    add_instance(warpmax_sm90 attention/tangents.cu.in attention_tangents_sm90_${T} ON)
    foreach(SIZES IN ITEMS SMALL LARGE)
      foreach(name IN ITEMS sm90 backward_sm90)
        add_instance(warpmax_sm90 attention/${name}.cu.in attention_${name}_${SIZES}_${T} ON)
      endforeach()
    endforeach()
  endif()
endforeach()
target_sources(warpmax_cuda PRIVATE attention/generic.cu attention/backward.cu attention/entry.cu
                                    attention/chunked.cu softmax/clusters.cu softmax/scaled_copy.cu
                                    attention/device.cpp attention/shared_memory.cpp
                                    attention/tangents.cpp softmax/entry.cpp)

foreach(target IN LISTS targets)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PUBLIC warpmax_headers CUDA::cudart)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
  if(WARPMAX_INSTRUMENTED)
    target_compile_definitions(${target} PRIVATE WARPMAX_INSTRUMENTED)
  endif()
  if(WARPMAX_STRICT)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endforeach()

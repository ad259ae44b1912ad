add_library(warpmax_cuda STATIC attention/entry.cu attention/backward.cu attention/backward_generic.cu
                                attention/generic.cu attention/shared_memory.cpp softmax/clusters.cu
                                softmax/entry.cpp)
set(targets warpmax_cuda)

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

foreach(X IN ITEMS __half __nv_bfloat16 float)
  set(Y ${X})
  foreach(PASS IN ITEMS Forward Backward)
    add_instance(warpmax_cuda softmax/instance.cu.in softmax_${PASS}_${X} ON)
  endforeach()
endforeach()

# These have few kernels, so both directions share a file.
set(PASS Both)
foreach(types IN ITEMS "__half;float" "__nv_bfloat16;float" "double;double")
  list(POP_FRONT types X Y)
  string(COMPARE NOTEQUAL "${X}" double tuned)
  add_instance(warpmax_cuda softmax/instance.cu.in softmax_${X}_${Y} ${tuned})
endforeach()

# wgmma exists only in sm_90a, so those kernels are compiled for it alone.
set(hopper ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER hopper INCLUDE REGEX "^90")
if(hopper)
  add_library(warpmax_sm90 OBJECT attention/tensor_maps.cpp)
  set_target_properties(warpmax_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_sources(warpmax_cuda PRIVATE $<TARGET_OBJECTS:warpmax_sm90>)
  target_compile_definitions(warpmax_cuda PRIVATE WARPMAX_WITH_SM90)
  target_compile_definitions(warpmax_sm90 PRIVATE WARPMAX_WITH_SM90)
  list(APPEND targets warpmax_sm90)
endif()

foreach(T IN ITEMS __half __nv_bfloat16)
  add_instance(warpmax_cuda attention/sm80.cu.in attention_sm80_${T} ON)
  add_instance(warpmax_cuda attention/backward_sm80.cu.in attention_backward_sm80_${T} ON)
  if(hopper)
    add_instance(warpmax_sm90 attention/backward_sm90.cu.in attention_backward_sm90_${T} ON)
    foreach(VARIANT IN ITEMS Plain General)
      add_instance(warpmax_sm90 attention/sm90.cu.in attention_sm90_${VARIANT}_${T} ON)
    endforeach()
  endif()
endforeach()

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

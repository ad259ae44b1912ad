add_library(warpmax_cuda STATIC softmax.cu clusters.cu)

foreach(types IN ITEMS "__half;__half" "__nv_bfloat16;__nv_bfloat16" "float;float"
                       "__half;float" "__nv_bfloat16;float" "double;double")
  list(POP_FRONT types X Y)
  set(IS_BACKWARD 0)
  foreach(PASS IN ITEMS Forward BackwardFromY BackwardFromX)
    string(REPLACE "__" "" instance "softmax_${PASS}_${X}_${Y}.cu")
    configure_file(softmax_instance.cu.in "${instance}" @ONLY)
    target_sources(warpmax_cuda PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${instance}")
    if(WARPMAX_STRICT AND NOT X STREQUAL "double")  # fp64 is not tuned, and may spill
      set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/${instance}" PROPERTIES
        COMPILE_OPTIONS -Xptxas=--warn-on-spills,--warning-as-error)
    endif()
    set(IS_BACKWARD 1)
  endforeach()
endforeach()

target_include_directories(warpmax_cuda PRIVATE .)
target_link_libraries(warpmax_cuda PUBLIC warpmax_headers CUDA::cudart)
target_compile_options(warpmax_cuda PRIVATE -Xfatbin=-compress-all)
if(WARPMAX_STRICT)
  target_compile_options(warpmax_cuda PRIVATE --Werror=all-warnings)
endif()

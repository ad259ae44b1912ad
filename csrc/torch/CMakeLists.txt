Python_add_library(_C MODULE WITH_SOABI
  attention_call.cpp attention_inputs.cpp attention_ops.cpp module.cpp operands.cpp raw.cpp
  score_options.cpp softmax_call.cpp softmax_ops.cpp)
target_link_libraries(_C PRIVATE warpmax_cpu torch_python)
set(built_with_cuda False)
if(WARPMAX_WITH_CUDA)
  target_link_libraries(_C PRIVATE warpmax_cuda c10_cuda)
  target_compile_definitions(_C PRIVATE WARPMAX_WITH_CUDA)
  set(built_with_cuda True)
endif()
# No run path: `import torch` has loaded every library by then, wherever it is installed.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${WARPMAX_PACKAGE_DIR}" SKIP_BUILD_RPATH ON)

file(CONFIGURE OUTPUT "${WARPMAX_PACKAGE_DIR}/_build_info.py" CONTENT [=[
"""Written by the build."""

TORCH_VERSION = "@TORCH_VERSION@"
WITH_CUDA = @built_with_cuda@
]=] @ONLY)

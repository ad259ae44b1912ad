Python_add_library(_C MODULE WITH_SOABI
  attention_autograd.cpp attention_call.cpp attention_inputs.cpp attention_ops.cpp module.cpp
  operands.cpp raw.cpp score_options.cpp softmax_call.cpp softmax_ops.cpp)
target_link_libraries(_C PRIVATE warpmax_cpu torch_python)
if(WARPMAX_WITH_CUDA)
  target_link_libraries(_C PRIVATE warpmax_cuda c10_cuda)
  target_compile_definitions(_C PRIVATE WARPMAX_WITH_CUDA)
endif()
# No run path: `import torch` has loaded every library by then, wherever it is installed.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${WARPMAX_PACKAGE_DIR}" SKIP_BUILD_RPATH ON)

Python_add_library(_C MODULE WITH_SOABI
  autograd_node.cpp back_end.cpp checks.cpp module.cpp op.cpp row_numbers.cpp score_options.cpp
  attention/cache_inputs.cpp attention/cache_ops.cpp attention/call.cpp attention/compact_masks.cpp
  attention/dropout_factors.cpp attention/inputs.cpp attention/merge_op.cpp attention/ops.cpp
  attention/results.cpp
  softmax/call.cpp softmax/log_ops.cpp softmax/loss_ops.cpp softmax/ops.cpp softmax/raw.cpp
  softmax/scaled_copy.cpp softmax/token_ops.cpp
  switch/overrides.cpp switch/serve.cpp switch/speed.cpp)
target_include_directories(_C PRIVATE .)
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O2>)  # it has no loop that -O3 would help
target_link_libraries(_C PRIVATE warpmax_cpu torch_python)
if(WARPMAX_WITH_CUDA)
  target_link_libraries(_C PRIVATE warpmax_cuda c10_cuda)
  target_compile_definitions(_C PRIVATE WARPMAX_WITH_CUDA)
endif()
# No run path: `import torch` has loaded every library by then, wherever it is installed.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${WARPMAX_PACKAGE_DIR}" SKIP_BUILD_RPATH ON)

// Launching a kernel of any of softmax's families.
#pragma once

#include "softmax/launchers.h"

namespace warpmax::softmax::cuda_backend {

struct Grid {
  int64_t blocks;
  int block_threads;
  int cluster_blocks = 1;
  int shared_bytes = 0;
};

inline Grid grid_of(const Plan& plan, int64_t row_slots) {
  return {plan.blocks(row_slots), plan.block_threads, plan.cluster_blocks};
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), Grid grid, cudaStream_t stream,
                   const std::type_identity_t<Arguments>&... arguments) {
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (grid.cluster_blocks > kPortableClusterBlocks) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.block_threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = grid.cluster_blocks > 1 ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace warpmax::softmax::cuda_backend

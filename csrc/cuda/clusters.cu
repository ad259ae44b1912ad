// Whether, and how large, clusters can be had on the current device.
#include <array>
#include <atomic>

#include "softmax_launchers.h"

namespace warpmax::softmax::cuda_backend {
namespace {

// Stands in for the real kernels: it is built for the same architectures.
__global__ void probe_kernel() {}

cudaError_t query_max_cluster_blocks(int device, int& blocks) {
  blocks = 1;
  int supported = 0;
  cudaFuncAttributes attributes{};
  cudaError_t status = cudaDeviceGetAttribute(&supported, cudaDevAttrClusterLaunch, device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  // Older PTX that the driver compiled for this GPU has no cluster code in it.
  if (status != cudaSuccess || supported == 0 || attributes.ptxVersion < 90) return status;

  // A whole SM's shared memory per block, as the kernels with most registers also take a whole SM.
  int shared_bytes = 0;
  status = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  for (const auto& [attribute, value] :
       {std::pair{cudaFuncAttributeNonPortableClusterSizeAllowed, 1},
        std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes}}) {
    if (status == cudaSuccess) status = cudaFuncSetAttribute(probe_kernel, attribute, value);
  }
  if (status != cudaSuccess) return status;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kMaxClusterBlocks);
  config.blockDim = dim3(kMaxBlockThreads);
  config.dynamicSmemBytes = shared_bytes;
  status = cudaOccupancyMaxPotentialClusterSize(&blocks, probe_kernel, &config);
  blocks = larger(blocks, 1);
  return status;
}

}  // namespace

cudaError_t max_cluster_blocks(int& blocks) {
  static std::array<std::atomic<int>, 128> known;  // by device; 0: not asked yet
  int device = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status != cudaSuccess) return status;
  if (device >= static_cast<int>(known.size())) return query_max_cluster_blocks(device, blocks);

  blocks = known[device].load(std::memory_order_relaxed);
  if (blocks != 0) return cudaSuccess;
  status = query_max_cluster_blocks(device, blocks);
  if (status == cudaSuccess) known[device].store(blocks, std::memory_order_relaxed);
  return status;
}

}  // namespace warpmax::softmax::cuda_backend

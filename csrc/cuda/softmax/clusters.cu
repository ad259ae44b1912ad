// Whether, and how large, clusters can be had on a stream. A green context may have too few
// multiprocessors for the largest.
#include <utility>

#include "driver.h"
#include "softmax/launchers.h"

namespace warpmax::softmax::cuda_backend {
namespace {

// Stands in for the real kernels: it is built for the same architectures.
__global__ void probe_kernel() {}

cudaError_t query_max_cluster_blocks(cudaStream_t stream, int& blocks) {
  blocks = 1;
  int device = 0;
  int supported = 0;
  cudaFuncAttributes attributes{};
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess)
    status = cudaDeviceGetAttribute(&supported, cudaDevAttrClusterLaunch, device);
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
  config.stream = stream;
  status = cudaOccupancyMaxPotentialClusterSize(&blocks, probe_kernel, &config);
  blocks = larger(blocks, 1);
  return status;
}

}  // namespace

cudaError_t max_cluster_blocks(cudaStream_t stream, int& blocks) {
  thread_local std::pair<unsigned long long, int> last_known;  // of a context; 0 blocks: of none
  unsigned long long context = 0;
  cudaError_t status = context_id(stream, context);
  if (status != cudaSuccess) return status;
  blocks = last_known.second;
  if (blocks != 0 && last_known.first == context) return cudaSuccess;
  status = query_max_cluster_blocks(stream, blocks);
  if (status == cudaSuccess) last_known = {context, blocks};
  return status;
}

}  // namespace warpmax::softmax::cuda_backend

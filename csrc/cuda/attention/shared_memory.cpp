// A kernel must ask for more than 48 KB once in each context. Asking in every launch would slow
// small calls.
#include <unordered_map>

#include "attention/launchers.h"
#include "driver.h"

namespace warpmax::attention::cuda_backend {

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  thread_local std::unordered_map<const void*, unsigned long long> last_context;
  unsigned long long context = 0;
  WARPMAX_TRY(current_context_id(context));
  const auto known = last_context.find(kernel);
  if (known != last_context.end() && known->second == context) return cudaSuccess;
  WARPMAX_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  last_context[kernel] = context;
  return cudaSuccess;
}

}  // namespace warpmax::attention::cuda_backend

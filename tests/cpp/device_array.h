// Numbers on the GPU in any element type. Each array is an allocation of its exact size, so that
// compute-sanitizer sees any access past its end.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "warpmax/core/dtype.h"

namespace warpmax::testing {

inline void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class DeviceBytes {
 public:
  // `offset` bytes of the allocation come before the data, to misalign it.
  template <class T>
  explicit DeviceBytes(const std::vector<T>& values, size_t offset = 0)
      : size_(values.size() * sizeof(T)), offset_(offset) {
    void* memory = nullptr;
    require(cudaMalloc(&memory, offset + size_));
    memory_.reset(memory);
    require(cudaMemcpy(data(), values.data(), size_, cudaMemcpyHostToDevice));
  }

  char* data() const { return static_cast<char*>(memory_.get()) + offset_; }

  template <class T>
  std::vector<double> read() const {
    std::vector<T> values(size_ / sizeof(T));
    require(cudaMemcpy(values.data(), data(), size_, cudaMemcpyDeviceToHost));
    std::vector<double> numbers;
    numbers.reserve(values.size());
    for (const T value : values) numbers.push_back(static_cast<Accumulator<T>>(value));
    return numbers;
  }

 private:
  size_t size_;
  size_t offset_;
  std::unique_ptr<void, cudaError_t (*)(void*)> memory_{nullptr, cudaFree};
};

template <class T>
DeviceBytes upload(const std::vector<double>& numbers, size_t offset_elements = 0) {
  std::vector<T> values;
  values.reserve(numbers.size());
  for (const double number : numbers) values.push_back(T(static_cast<Accumulator<T>>(number)));
  return DeviceBytes(values, offset_elements * sizeof(T));
}

}  // namespace warpmax::testing

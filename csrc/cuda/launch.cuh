// Launching a kernel, and its shared memory.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

// Each kernel keeps all its shared memory in one struct, laid over this array.
extern __shared__ uint4 dynamic_shared[];

namespace steerx::cuda {

template <typename Shared>
__device__ __forceinline__ Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

struct NoShared {};

__host__ __device__ constexpr int64_t ceil_div(int64_t size, int64_t part) {
  return (size + part - 1) / part;
}

inline const char* error_message(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Grids have one dimension, because only the first may exceed 65,535.
template <typename Shared, typename Kernel, typename... Arguments>
const char* launch(Kernel kernel, int64_t blocks, int threads, void* stream, Arguments... arguments) {
  static_assert(sizeof(Shared) <= 48 * 1024, "more shared memory needs an opt-in for each device");
  if (blocks > INT32_MAX) return "the batch is too large for one CUDA launch";
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = static_cast<cudaStream_t>(stream);
  return error_message(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace steerx::cuda

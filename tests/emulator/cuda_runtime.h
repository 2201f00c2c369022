// Stands in for CUDA's header, so that a C++ compiler builds the unchanged kernels. It holds only what
// they use: one-dimensional launches, dynamic shared memory, block barriers and whole-warp shuffles.
#pragma once

#include <math.h>

#include <cstring>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::warp_exchange(mask, bits, line)[lane % emulator::kWarpSize];
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip, line);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int delta, int line = __builtin_LINE()) {
  const int lane = threadIdx.x % emulator::kWarpSize;
  return __shfl_sync(mask, value, lane < delta ? lane : lane - delta, line);
}

// Fibres never interrupt each other, so a plain addition is atomic.
__attribute__((no_sanitize("thread"))) inline unsigned atomicAdd(unsigned* address, unsigned amount) {
#ifdef __SANITIZE_THREAD__
  emulator::check_access(address, sizeof *address, emulator::kAtomic);
#endif
  *address += amount;
  return *address - amount;
}

inline uint4 __ldg(const uint4* address) {
  emulator::check_aligned(address, sizeof *address);
  return *address;
}

inline void __stwb(uint4* address, uint4 value) {
  emulator::check_aligned(address, sizeof *address);
  *address = value;
}

using cudaError_t = int;
using cudaStream_t = struct CUstream_st*;
constexpr cudaError_t cudaSuccess = 0;
const char* cudaGetErrorString(cudaError_t error);

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = 1000 * STEERX_CUDA_TOOLKIT;
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const auto& [grid, block, shared_bytes, stream] = *config;
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) {
    return emulator::refuse("only one-dimensional launches are emulated");
  }
  return emulator::launch(grid.x, block.x, shared_bytes, [&] { kernel(arguments...); });
}

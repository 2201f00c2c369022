// Reductions and prefix sums. Every thread of the warp or block must make the call, and each gets the
// result. The order of additions is fixed, so a result is the same on every run.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

namespace steerx::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Min {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};

template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int flip = kWarpSize / 2; flip > 0; flip /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, flip));
  }
  return value;
}

// The sum over this lane and the lanes before it.
template <typename T>
__device__ __forceinline__ T warp_running_sum(T value) {
#pragma unroll
  for (unsigned step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, step);
    if (threadIdx.x % kWarpSize >= step) value += earlier;
  }
  return value;
}

// `partials` is shared memory with one entry for each warp, free again on return.
template <typename T, int kWarps, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, T (&partials)[kWarps]) {
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = partials[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, partials[warp]);
  __syncthreads();
  return value;
}

// The sum over the threads before this one.
template <int kWarps>
__device__ __forceinline__ float block_sum_before(float value, float (&partials)[kWarps]) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const float running = warp_running_sum(value);
  const float previous = __shfl_up_sync(kWholeWarp, running, 1);
  if (lane == kWarpSize - 1) partials[threadIdx.x / kWarpSize] = running;
  __syncthreads();
  float earlier_warps = 0.0f;
  for (unsigned warp = 0; warp < threadIdx.x / kWarpSize; ++warp) earlier_warps += partials[warp];
  __syncthreads();
  return lane == 0 ? earlier_warps : earlier_warps + previous;
}

}  // namespace steerx::cuda

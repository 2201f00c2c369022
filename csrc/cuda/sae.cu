// sae_encode: the latents where pre = product * scale + bias is above both 0 and the threshold.
// sae_decode: out[row] = sum of values[row, slot] * weight[ids[row, slot]] + bias, summed in float32.
#include "../common/cuda_api.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "vector.cuh"

namespace steerx::cuda {
namespace {

constexpr int kEncodeThreads = 512;
constexpr int kRun = 8;  // neighbouring latents that a thread takes at a time: 16 bytes of the narrow types

struct EncodeShared {
  int warp_counts[kEncodeThreads / kWarpSize];
};

// Calls use(i, element first + i) for a run, with 0 for the elements past the row's end.
template <typename T, typename Use>
__device__ __forceinline__ void for_run(const T* row, int64_t first, int64_t length, Use use) {
#pragma unroll
  for (int start = 0; start < kRun; start += kWidth<T>) {
    const Vector<T> vector = load_vector(row, first + start, length, 0.0f);
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) use(start + i, to_float(vector[i]));
  }
}

// A run's latents: their values, or 0 for the inactive ones.
template <typename T>
__device__ __forceinline__ void activate(const SaeEncodeArgs& args, const T* products, int64_t first,
                                         float (&z)[kRun]) {
  for_run(products, first, args.latents, [&](int i, float product) { z[i] = product; });
  if (args.scales) for_run(args.scales, first, args.latents, [&](int i, float scale) { z[i] *= scale; });
  if (args.biases) for_run(args.biases, first, args.latents, [&](int i, float bias) { z[i] += bias; });
  if (args.thresholds) {
    const auto cut = [&](int i, float threshold) { z[i] = z[i] > threshold ? z[i] : 0.0f; };
    for_run(args.thresholds, first, args.latents, cut);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) z[i] = z[i] > 0.0f ? z[i] : 0.0f;
}

// Gives each thread the first of `wanted` slots, in the threads' order, and adds them all to `taken`.
__device__ __forceinline__ int64_t take_slots(int wanted, int64_t& taken) {
  auto& warp_counts = shared_memory<EncodeShared>().warp_counts;
  const unsigned own_warp = threadIdx.x / kWarpSize;
  const int running = warp_running_sum(wanted);
  if (threadIdx.x % kWarpSize == kWarpSize - 1) warp_counts[own_warp] = running;
  __syncthreads();
  int before = running - wanted, total = 0;
#pragma unroll
  for (unsigned warp = 0; warp < kEncodeThreads / kWarpSize; ++warp) {
    const int count = warp_counts[warp];
    before += warp < own_warp ? count : 0;
    total += count;
  }
  __syncthreads();
  taken += total;
  return taken - total + before;
}

// One block a row. Even at one token it reads a small fraction of what the product before it did.
template <typename T>
__global__ void __launch_bounds__(kEncodeThreads) collect_active(SaeEncodeArgs args) {
  const int64_t row = blockIdx.x;
  const T* products = static_cast<const T*>(args.products) + row * args.latents;
  int64_t count = 0;
  for (int64_t start = 0; start < args.latents; start += kEncodeThreads * kRun) {
    const int64_t first = start + threadIdx.x * kRun;
    float z[kRun];
    activate(args, products, first, z);
    int active = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) active += z[i] > 0.0f;
    int64_t slot = take_slots(active, count);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (z[i] > 0.0f) record_latent(args, row, slot++, first + i, z[i]);
    }
  }
  for (int64_t slot = count + threadIdx.x; slot < args.capacity; slot += kEncodeThreads) {
    args.ids[row * args.capacity + slot] = -1;
    args.values[row * args.capacity + slot] = 0.0f;
  }
  if (threadIdx.x == 0) args.counts[row] = static_cast<int32_t>(count);
}

constexpr int kDecodeThreads = 256;
constexpr int64_t kEnoughBlocks = 2 * 132;  // two for each multiprocessor of an H100
constexpr unsigned kFewestLanes = 2;        // together they read one 32-byte sector

struct DecodeShared {
  float sums[kDecodeThreads * kWidth<Float16>];  // [teams, the tile's columns]
};

// One block for each row and tile of columns. A team of `lanes` threads spans the tile, and the teams take
// turns at the slots.
template <typename T>
__global__ void __launch_bounds__(kDecodeThreads)
    sum_active(SaeDecodeArgs args, unsigned lanes, unsigned tiles) {
  const int64_t row = blockIdx.x / tiles;
  const unsigned columns = lanes * kWidth<T>, teams = kDecodeThreads / lanes;
  const int64_t tile = int64_t{blockIdx.x % tiles} * columns, first = tile + threadIdx.x % lanes * kWidth<T>;
  float sums[kWidth<T>] = {};
  for (int64_t slot = threadIdx.x / lanes, end = used_slots(args, row); slot < end; slot += teams) {
    const int64_t id = args.ids[row * args.slots + slot];
    const float value = args.values[row * args.slots + slot];
    if (!is_latent(args, id)) continue;
    const T* weights = static_cast<const T*>(args.weight) + id * args.width;
    const Vector<T> vector = load_vector(weights, first, args.width, 0.0f);
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) sums[i] += value * to_float(vector[i]);
  }

  float* shared = shared_memory<DecodeShared>().sums;
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) shared[threadIdx.x * kWidth<T> + i] = sums[i];
  __syncthreads();
  const int64_t column = tile + threadIdx.x;
  if (threadIdx.x >= columns || column >= args.width) return;
  float total = 0.0f;
  for (unsigned team = 0; team < teams; ++team) total += shared[team * columns + threadIdx.x];
  if (args.bias) total += to_float(static_cast<const T*>(args.bias)[column]);
  static_cast<T*>(args.out)[row * args.width + column] = from_float<T>(total);
}

}  // namespace

const char* sae_encode(const SaeEncodeArgs& args, void* stream) {
  const auto kernel = with_dtype(args.dtype, [](auto zero) { return &collect_active<decltype(zero)>; });
  return launch<EncodeShared>(kernel, args.rows, kEncodeThreads, stream, args);
}

// Few rows get narrow tiles, so that one token still spreads over the whole GPU.
const char* sae_decode(const SaeDecodeArgs& args, void* stream) {
  const int64_t vectors = ceil_div(args.width * item_bytes(args.dtype), sizeof(uint4));
  unsigned lanes = kWarpSize;
  while (lanes > kFewestLanes && args.rows * ceil_div(vectors, lanes) < kEnoughBlocks) lanes /= 2;
  const unsigned tiles = ceil_div(vectors, lanes);
  const auto kernel = with_dtype(args.dtype, [](auto zero) { return &sum_active<decltype(zero)>; });
  return launch<DecodeShared>(kernel, args.rows * tiles, kDecodeThreads, stream, args, lanes, tiles);
}

}  // namespace steerx::cuda

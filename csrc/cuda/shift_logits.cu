// shift_logits in one launch. Each block owns a slice of an output row: it works out the row's statistics
// for itself, copies or masks the slice, and then writes the candidates that fall within it.
#include "../common/cuda_api.h"
#include "../common/shift.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "vector.cuh"

namespace steerx::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadVectors = 4;
constexpr int kResidentBlocks = 4;  // All that Turing holds. Left to aim at 8, ptxas spills registers.

template <typename T>
constexpr int kSlice = kThreads * kThreadVectors * kWidth<T>;

struct ShiftShared {
  float partials[kThreads / kWarpSize];
};

// Shares a row's used slots out among the block's threads, by their index in the [batch, k] arrays.
template <typename Visit>
__device__ __forceinline__ void for_each_used(const ShiftArgs& args, int64_t row, Visit visit) {
  for (int64_t slot = threadIdx.x; slot < args.k; slot += kThreads) {
    const int64_t index = row * args.k + slot;
    if (slot_is_used(slot, args.counts[row], args.ids[index], args.vocab)) visit(index);
  }
}

template <typename Visit>
__device__ __forceinline__ void for_each_live(const ShiftArgs& args, int64_t row, Visit visit) {
  for_each_used(args, row, [&](int64_t index) {
    if (value_is_live(args.values[index])) visit(args.values[index], args.top_scores[index]);
  });
}

__device__ __forceinline__ bool has_used_slot(const ShiftArgs& args, int64_t row, ShiftShared& shared) {
  float used = 0.0f;
  for_each_used(args, row, [&](int64_t) { used = 1.0f; });
  return block_reduce(used, Max{}, shared.partials) > 0.0f;
}

// Only the fields that args.normalize reads are reduced over the block.
__device__ __forceinline__ ValueStats value_stats(const ShiftArgs& args, int64_t row, ShiftShared& shared) {
  const Normalize mode = args.normalize;
  ValueStats stats{INFINITY, -INFINITY, -INFINITY, 0.0f, 0.0f};
  if (mode == Normalize::kNone || mode == Normalize::kClamp) return stats;
  for_each_live(args, row, [&](float value, float top_score) {
    stats.low = fminf(stats.low, clamp_value(value));
    stats.high = fmaxf(stats.high, clamp_value(value));
    stats.top = fmaxf(stats.top, top_score);
  });
  if (mode == Normalize::kCenter) {
    stats.top = block_reduce(stats.top, Max{}, shared.partials);
  } else {
    stats.high = block_reduce(stats.high, Max{}, shared.partials);
  }
  if (mode == Normalize::kMinMax) {
    stats.low = block_reduce(stats.low, Min{}, shared.partials);
    return stats;
  }
  for_each_live(args, row, [&](float value, float top_score) {
    const float weight = slot_weight(mode, value, top_score, stats);
    stats.weight += weight;
    stats.weighted += weight * clamp_value(value);
  });
  stats.weight = block_reduce(stats.weight, Sum{}, shared.partials);
  if (mode == Normalize::kCenter) stats.weighted = block_reduce(stats.weighted, Sum{}, shared.partials);
  return stats;
}

template <typename T>
__device__ __forceinline__ void fill_slice(const T* scores, T* out, int64_t start, int64_t vocab, bool mask) {
  constexpr int kStride = kThreads * kWidth<T>;
  const int64_t first = start + threadIdx.x * kWidth<T>;
  Vector<T> vectors[kThreadVectors];
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    vectors[i] = mask ? full_vector<T>(-INFINITY) : load_vector(scores, first + i * kStride, vocab, 0.0f);
  }
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) store_vector(out, first + i * kStride, vocab, vectors[i]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) shift_slices(ShiftArgs args, unsigned slices) {
  ShiftShared& shared = shared_memory<ShiftShared>();
  const int64_t row = blockIdx.x / slices;
  const T* scores = static_cast<const T*>(args.scores) + row * args.row_stride;
  T* out = static_cast<T*>(args.out) + row * args.vocab;
  const int64_t start = int64_t{blockIdx.x % slices} * kSlice<T> - misalignment(out);

  fill_slice(scores, out, start, args.vocab, args.mask && has_used_slot(args, row, shared));
  const ValueStats stats = value_stats(args, row, shared);
  const float beta = args.betas ? args.betas[row] : args.beta;
  __syncthreads();  // A candidate overwrites what another thread has filled in.
  for_each_used(args, row, [&](int64_t index) {
    const int64_t id = args.ids[index];
    if (id < start || id >= start + kSlice<T>) return;
    out[id] = shifted_score(args, scores[id], args.values[index], beta, stats);
  });
}

}  // namespace

const char* shift_logits(const ShiftArgs& args, void* stream) {
  return with_dtype(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t slices = aligned_slices<T>(args.vocab, kSlice<T>);
    return launch<ShiftShared>(shift_slices<T>, args.batch * slices, kThreads, stream, args, slices);
  });
}

}  // namespace steerx::cuda

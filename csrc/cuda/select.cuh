// What the two routes of select_candidates share. Both cut each row into slices, make a list of each
// slice's best keys, merge the lists into the row's k best in order, and end in write_candidates.
#pragma once

#include "../common/args.h"
#include "../common/order.h"
#include "launch.cuh"
#include "reduce.cuh"

namespace steerx::cuda {

constexpr int kSelectThreads = 512;
constexpr int kSelectWarps = kSelectThreads / kWarpSize;

// The softmax mass of one warp's scores, relative to the highest of them.
struct WarpMass {
  float top;
  float sum;
};

// The workspace, as 8-byte words: keys, then masses, then whatever a route adds.
struct Lists {
  unsigned slices;   // in a row
  unsigned length;   // of a slice's list
  Key* keys;         // [batch, slices, length]; kNoKey where a slice has too few candidates
  WarpMass* masses;  // [batch, slices, kSelectWarps]; written only if needs_row_mass

  int64_t words(int64_t batch) const { return batch * slices * (length + kSelectWarps); }

  Lists placed(void* workspace, int64_t batch) const {
    static_assert(sizeof(WarpMass) == sizeof(Key));
    Key* first = static_cast<Key*>(workspace);
    return {slices, length, first, reinterpret_cast<WarpMass*>(first + batch * slices * length)};
  }
};

struct NucleusShared {
  float sums[kSelectWarps];
  unsigned ends[kSelectWarps];
};

__device__ __forceinline__ bool needs_row_mass(const SelectArgs& args) {
  return args.top_p < 1.0f && !args.renormalize;
}

// For a block that works on slice number blockIdx.x of the batch.
template <int kScores>
__device__ __forceinline__ void write_warp_mass(const float (&scores)[kScores], const Lists& lists) {
  float top = -INFINITY;
#pragma unroll
  for (int i = 0; i < kScores; ++i) top = fmaxf(top, scores[i]);
  top = warp_reduce(top, Max{});
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kScores; ++i) sum += mass(scores[i], top);
  sum = warp_reduce(sum, Sum{});
  if (threadIdx.x % kWarpSize == 0) {
    lists.masses[int64_t{blockIdx.x} * kSelectWarps + threadIdx.x / kWarpSize] = {top, sum};
  }
}

// This thread's part of the mass of row blockIdx.x.
__device__ __forceinline__ float row_mass_part(const Lists& lists, float top) {
  const unsigned count = lists.slices * kSelectWarps;
  const WarpMass* masses = lists.masses + int64_t{blockIdx.x} * count;
  float sum = 0.0f;
  for (unsigned i = threadIdx.x; i < count; i += kSelectThreads)
    sum += masses[i].sum * mass(masses[i].top, top);
  return sum;
}

// The first slot outside the nucleus, or k. Each thread takes a run of neighbouring slots.
__device__ __forceinline__ unsigned nucleus_end(const SelectArgs& args, const Lists& lists, const Key* sorted,
                                                NucleusShared& shared) {
  const unsigned k = args.k;
  const unsigned run = ceil_div(k, kSelectThreads);
  const unsigned first = threadIdx.x * run;
  const unsigned last = Min{}(first + run, k);
  const float top = key_score(sorted[0]);

  float run_mass = 0.0f;
  for (unsigned slot = first; slot < last; ++slot) run_mass += mass(key_score(sorted[slot]), top);
  const float total =
      block_reduce(args.renormalize ? run_mass : row_mass_part(lists, top), Sum{}, shared.sums);
  const float before_run = block_sum_before(run_mass, shared.sums);

  float within_run = 0.0f;  // summed apart from before_run, which would swallow small masses
  unsigned slot = first;
  for (; slot < last && in_nucleus(slot, before_run + within_run, total, args.top_p); ++slot) {
    within_run += mass(key_score(sorted[slot]), top);
  }
  return block_reduce(slot < last ? slot : k, Min{}, shared.ends);
}

// Writes the outputs of row blockIdx.x from its k best keys, which are in descending order.
__device__ __forceinline__ void write_candidates(const SelectArgs& args, const Lists& lists,
                                                 const Key* sorted, NucleusShared& shared) {
  const unsigned end = args.top_p < 1.0f ? nucleus_end(args, lists, sorted, shared) : args.k;
  const int64_t row = blockIdx.x;
  for (unsigned slot = threadIdx.x; slot < args.k; slot += kSelectThreads) {
    const Key key = slot < end ? sorted[slot] : kNoKey;
    const Key next = slot + 1 < end ? sorted[slot + 1] : kNoKey;
    args.ids[row * args.k + slot] = key_id(key);
    args.top_scores[row * args.k + slot] = key_score(key);
    if (key != kNoKey && next == kNoKey) args.counts[row] = slot + 1;
    if (key == kNoKey && slot == 0) args.counts[row] = 0;
  }
}

}  // namespace steerx::cuda

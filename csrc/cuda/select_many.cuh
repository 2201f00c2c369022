// select_candidates for any k, in three launches: sort each slice, merge by rank, write the outputs.
#pragma once

#include "select.cuh"

namespace steerx::cuda::many {

constexpr int kThreadScores = 4;
constexpr int kSlice = kSelectThreads * kThreadScores;

struct SortShared {
  Key keys[kSlice];
};

// A bitonic sort into descending order, with a barrier before and after.
__device__ __forceinline__ void sort_keys(Key (&keys)[kSlice]) {
  __syncthreads();
  for (unsigned run = 2; run <= kSlice; run *= 2) {
    for (unsigned gap = run / 2; gap > 0; gap /= 2) {
      for (unsigned pair = threadIdx.x; pair < kSlice / 2; pair += kSelectThreads) {
        const unsigned left = 2 * pair - (pair & (gap - 1));
        const Key a = keys[left], b = keys[left + gap];
        const bool descending = (left & run) == 0;
        if (descending ? a < b : a > b) {
          keys[left] = b;
          keys[left + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

// One block for each slice.
template <typename T>
__global__ void __launch_bounds__(kSelectThreads) sort_slices(SelectArgs args, Lists lists) {
  SortShared& shared = shared_memory<SortShared>();
  const T* row = static_cast<const T*>(args.scores) + blockIdx.x / lists.slices * args.row_stride;
  float scores[kThreadScores];
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) {
    const unsigned place = i * kSelectThreads + threadIdx.x;
    const int64_t id = int64_t{blockIdx.x % lists.slices} * kSlice + place;
    scores[i] = id < args.vocab ? to_float(row[id]) : -INFINITY;
    shared.keys[place] = make_key(scores[i], id);
  }
  if (needs_row_mass(args)) write_warp_mass(scores, lists);
  sort_keys(shared.keys);
  Key* list = lists.keys + int64_t{blockIdx.x} * lists.length;
  for (unsigned place = threadIdx.x; place < lists.length; place += kSelectThreads)
    list[place] = shared.keys[place];
}

// How many keys of a descending list reach `floor`.
__device__ __forceinline__ unsigned count_reaching(const Key* list, unsigned length, Key floor) {
  unsigned low = 0, high = length;
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    if (list[middle] >= floor) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// One block for each list. A key's slot in `sorted` [batch, k] is the number of keys that come before it.
// Among the copies of kNoKey, those of an earlier list come first, so each slot is written exactly once.
__global__ void __launch_bounds__(kSelectThreads) rank_keys(Lists lists, unsigned k, Key* sorted) {
  const int64_t row = blockIdx.x / lists.slices;
  const unsigned own = blockIdx.x % lists.slices;
  const Key* row_lists = lists.keys + row * lists.slices * lists.length;
  for (unsigned place = threadIdx.x; place < lists.length; place += kSelectThreads) {
    const Key key = row_lists[own * lists.length + place];
    unsigned slot = place;
    for (unsigned other = 0; other < lists.slices && slot < k; ++other) {
      if (other == own) continue;
      slot += count_reaching(row_lists + other * lists.length, lists.length, other < own ? key : key + 1);
    }
    if (slot < k) sorted[row * k + slot] = key;
  }
}

// One block for each row.
__global__ void __launch_bounds__(kSelectThreads)
    write_rows(SelectArgs args, Lists lists, const Key* sorted) {
  write_candidates(args, lists, sorted + blockIdx.x * args.k, shared_memory<NucleusShared>());
}

inline Lists plan_lists(const SelectArgs& args) {
  const int64_t length = args.k < kSlice ? args.k : kSlice;
  return {static_cast<unsigned>(ceil_div(args.vocab, kSlice)), static_cast<unsigned>(length), nullptr,
          nullptr};
}

inline int64_t workspace_words(const SelectArgs& args) {
  return plan_lists(args).words(args.batch) + args.batch * args.k;
}

inline const char* select(const SelectArgs& args, void* workspace, void* stream) {
  const Lists lists = plan_lists(args).placed(workspace, args.batch);
  Key* sorted = lists.keys + lists.words(args.batch);
  const int64_t slices = args.batch * lists.slices;
  const auto sort = with_dtype(args.dtype, [](auto zero) { return &sort_slices<decltype(zero)>; });
  const char* error = launch<SortShared>(sort, slices, kSelectThreads, stream, args, lists);
  if (!error) error = launch<NoShared>(rank_keys, slices, kSelectThreads, stream, lists, args.k, sorted);
  return error ? error
               : launch<NucleusShared>(write_rows, args.batch, kSelectThreads, stream, args, lists, sorted);
}

}  // namespace steerx::cuda::many

// select_candidates for k up to kMaxFew, in two launches that read the scores once and sort only k keys.
#pragma once

#include "radix.cuh"
#include "select.cuh"
#include "vector.cuh"

namespace steerx::cuda::few {

constexpr int kMaxFew = 256;
constexpr int kMaxList = kMaxFew + kSpareKeys;
constexpr int kThreadScores = 16;
constexpr int kSlice = kSelectThreads * kThreadScores;
constexpr int kResidentBlocks = 2;  // One loads while another searches. With 3, registers spill.

struct FilterShared {
  RadixShared radix;
  Key maxima[kSelectThreads];
  Key survivors[kMaxList * kThreadScores];  // At most kMaxList threads have any, whatever the scores.
  unsigned survivor_count;
  unsigned listed;
};

struct MergeShared {
  RadixShared radix;
  NucleusShared nucleus;
  Key best[kMaxList];
  Key sorted[kMaxFew];
  unsigned best_count;
};

// How far a thread's i-th score lies past its first. Neighbouring threads load neighbouring vectors.
template <typename T>
__device__ constexpr int score_offset(int i) {
  return i / kWidth<T> * kSelectThreads * kWidth<T> + i % kWidth<T>;
}

template <typename T>
__device__ __forceinline__ void load_scores(const T* row, int64_t first, int64_t vocab,
                                            float (&scores)[kThreadScores]) {
  Vector<T> vectors[kThreadScores / kWidth<T>];
#pragma unroll
  for (int i = 0; i < kThreadScores; i += kWidth<T>) {
    vectors[i / kWidth<T>] = load_vector(row, first + score_offset<T>(i), vocab, -INFINITY);
  }
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) scores[i] = to_float(vectors[i / kWidth<T>][i % kWidth<T>]);
}

template <typename T>
__device__ __forceinline__ Key best_key(const float (&scores)[kThreadScores], int64_t first) {
  float best = -INFINITY;
  int offset = 0;
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) {
    if (scores[i] > best) {
      best = scores[i];
      offset = score_offset<T>(i);
    }
  }
  return make_key(best, first + offset);
}

template <typename T>
__device__ __forceinline__ void keep_survivors(const float (&scores)[kThreadScores], int64_t first, Key floor,
                                               FilterShared& shared) {
  const float floor_score = key_score(floor);  // One comparison of floats spares most scores their key.
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) {
    if (scores[i] < floor_score) continue;
    const Key key = make_key(scores[i], first + score_offset<T>(i));
    if (key >= floor) shared.survivors[atomicAdd(&shared.survivor_count, 1u)] = key;
  }
}

// One block for each slice. A floor that k of the threads' maxima reach is reached by the slice's k best
// keys too, and by few others.
template <typename T>
__global__ void __launch_bounds__(kSelectThreads, kResidentBlocks)
    filter_slices(SelectArgs args, Lists lists) {
  FilterShared& shared = shared_memory<FilterShared>();
  const T* row = static_cast<const T*>(args.scores) + blockIdx.x / lists.slices * args.row_stride;
  const int64_t first =
      int64_t{blockIdx.x % lists.slices} * kSlice + threadIdx.x * kWidth<T> - misalignment(row);
  float scores[kThreadScores];
  load_scores(row, first, args.vocab, scores);
  if (needs_row_mass(args)) write_warp_mass(scores, lists);

  const Key best = best_key<T>(scores, first);
  shared.maxima[threadIdx.x] = best;
  if (threadIdx.x == 0) shared.survivor_count = shared.listed = 0;
  __syncthreads();
  const Key floor = find_floor(shared.maxima, kSelectThreads, args.k, shared.radix);
  if (best >= floor) keep_survivors<T>(scores, first, floor, shared);
  __syncthreads();

  Key* list = lists.keys + int64_t{blockIdx.x} * lists.length;
  const unsigned listed =
      copy_largest(shared.survivors, shared.survivor_count, args.k, list, shared.listed, shared.radix);
  if (listed + threadIdx.x < lists.length) list[listed + threadIdx.x] = kNoKey;
}

// One block for each row. So few keys are sorted fastest by counting, for each, the larger ones.
__global__ void __launch_bounds__(kSelectThreads, kResidentBlocks) merge_lists(SelectArgs args, Lists lists) {
  static_assert(kMaxList <= kSelectThreads);
  MergeShared& shared = shared_memory<MergeShared>();
  if (threadIdx.x == 0) shared.best_count = 0;
  if (threadIdx.x < kMaxFew) shared.sorted[threadIdx.x] = kNoKey;
  __syncthreads();

  const unsigned row_keys = lists.slices * lists.length;
  const Key* keys = lists.keys + int64_t{blockIdx.x} * row_keys;
  const unsigned count = copy_largest(keys, row_keys, args.k, shared.best, shared.best_count, shared.radix);
  if (threadIdx.x < count) {
    const Key key = shared.best[threadIdx.x];
    unsigned slot = 0;
#pragma unroll 8
    for (unsigned other = 0; other < count; ++other) slot += shared.best[other] > key;
    if (slot < args.k) shared.sorted[slot] = key;
  }
  __syncthreads();
  write_candidates(args, lists, shared.sorted, shared.nucleus);
}

inline Lists plan_lists(const SelectArgs& args) {
  const int64_t slices =
      with_dtype(args.dtype, [&](auto zero) { return aligned_slices<decltype(zero)>(args.vocab, kSlice); });
  return {static_cast<unsigned>(slices), static_cast<unsigned>(args.k + kSpareKeys), nullptr, nullptr};
}

inline int64_t workspace_words(const SelectArgs& args) { return plan_lists(args).words(args.batch); }

inline const char* select(const SelectArgs& args, void* workspace, void* stream) {
  const Lists lists = plan_lists(args).placed(workspace, args.batch);
  const auto filter = with_dtype(args.dtype, [](auto zero) { return &filter_slices<decltype(zero)>; });
  const char* error =
      launch<FilterShared>(filter, args.batch * lists.slices, kSelectThreads, stream, args, lists);
  return error ? error : launch<MergeShared>(merge_lists, args.batch, kSelectThreads, stream, args, lists);
}

}  // namespace steerx::cuda::few

// head_shift: the launches of select_candidates, one for the candidates' values, and that of shift_logits.
//   values[b, k] = tables[heads[b], ids[b, k]] + embeddings[ids[b, k]] . queries[b], summed in float32
#include "../common/cuda_api.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "vector.cuh"

namespace steerx::cuda {
namespace {

constexpr int kThreads = 128;

struct HeadShared {
  float sums[kThreads / kWarpSize];
};

// One block for each candidate. The counts that the shift is to use go to `valued`, not over those of the
// selection, which other blocks are still reading.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    value_candidates(HeadArgs args, HeadSlots slots, int32_t* valued) {
  const unsigned limit = args.limit;
  const int64_t row = blockIdx.x / limit, slot = blockIdx.x % limit;
  const float* table = row_table(args, row);
  const int32_t count = valued_slots(args, table, slots.counts[row]);
  if (slot == 0 && threadIdx.x == 0) valued[row] = count;
  if (slot >= count) return;

  const int64_t id = slots.ids[row * args.k + slot];
  const float entry = table[id];
  const T* embedding = static_cast<const T*>(args.embeddings) + id * args.embedding_stride;
  const float* query = args.queries + row * args.hidden;
  float sum = 0.0f;
  for (int64_t first = threadIdx.x * kWidth<T>; first < args.hidden; first += kThreads * kWidth<T>) {
    sum += dot(load_vector(embedding, first, args.hidden, 0.0f), query, first, args.hidden);
  }
  sum = block_reduce(sum, Sum{}, shared_memory<HeadShared>().sums);
  if (threadIdx.x == 0) slots.values[row * args.k + slot] = sum + entry;
}

int64_t selection_bytes(const HeadArgs& args) { return select_candidates_workspace(selection(args, {})); }

}  // namespace

// The selection's own workspace, a whole number of 8-byte words; then ids, scores, values and two counts.
int64_t head_shift_workspace(const HeadArgs& args) {
  const int64_t slot_bytes = sizeof(int64_t) + 2 * sizeof(float);
  return selection_bytes(args) + args.batch * (args.k * slot_bytes + 2 * sizeof(int32_t));
}

const char* head_shift(const HeadArgs& args, void* workspace, void* stream) {
  const int64_t size = args.batch * args.k;
  HeadSlots slots;
  slots.ids = reinterpret_cast<int64_t*>(static_cast<char*>(workspace) + selection_bytes(args));
  slots.top_scores = reinterpret_cast<float*>(slots.ids + size);
  slots.values = slots.top_scores + size;
  slots.counts = reinterpret_cast<int32_t*>(slots.values + size);
  int32_t* valued = slots.counts + args.batch;

  if (const char* error = select_candidates(selection(args, slots), workspace, stream)) return error;
  const auto kernel =
      with_dtype(args.embedding_dtype, [](auto zero) { return &value_candidates<decltype(zero)>; });
  const int64_t blocks = args.batch * args.limit;
  if (const char* error = launch<HeadShared>(kernel, blocks, kThreads, stream, args, slots, valued))
    return error;
  slots.counts = valued;
  return shift_logits(shifting(args, slots), stream);
}

}  // namespace steerx::cuda

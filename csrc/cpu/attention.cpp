// Each sibling attends to the shared prefix and to itself. Threads share heads, and ranges of the prefix when
// the heads do not divide among them; a second pass merges the ranges with the siblings' own slots.
#include <memory>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {

void sibling_attention(const Kernels& kernels, const AttentionArgs& args, int threads) {
  constexpr int64_t kSlotStep = 16;
  const int64_t rows = args.siblings * args.group, row_blocks = divide_up(rows, kBlockRows);
  const int64_t heads = args.batch * args.kv_heads, blocks = heads * row_blocks;
  threads = threads_for_product(rows, heads * (args.prefix + 1) * (args.key_size + args.value_size), threads);
  const int64_t ranges = balanced_pieces(blocks, threads, divide_up(args.prefix, kSlotStep));
  const auto block_at = [&](int64_t index) {
    const int64_t head = index / row_blocks, part = index % row_blocks;
    return QueryBlock{head / args.kv_heads, head % args.kv_heads, piece(rows, 1, row_blocks, part)};
  };

  // [blocks, ranges, rows of a block, a partial softmax]
  const int64_t range_floats = divide_up(rows, row_blocks) * padded_stride(args.value_size);
  const std::unique_ptr<float[]> storage(new float[blocks * ranges * range_floats + 16]);
  float* partials = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(storage.get()), 64));
  parallel_for(threads, blocks * ranges, [&](int64_t begin, int64_t end) {
    float* scratch = thread_scratch(attention_scratch(args.key_size));
    for (int64_t task = begin; task < end; ++task) {
      const Span slots = piece(args.prefix, kSlotStep, ranges, task % ranges);
      kernels.attend_to_prefix(args, block_at(task / ranges), slots, scratch, partials + task * range_floats);
    }
  });
  parallel_for(threads, blocks, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      float* first = partials + block * ranges * range_floats;
      kernels.merge_attention(args, block_at(block), first, ranges, range_floats);
    }
  });
}

}  // namespace steerx::cpu

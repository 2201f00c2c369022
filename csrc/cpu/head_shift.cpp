// select_candidates, the candidates' values and shift_logits, a row at a time, so that a row is still in the
// cache when it is copied.
#include <vector>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {

void head_shift(const Kernels& kernels, const HeadArgs& args, int threads) {
  const int64_t item = item_bytes(args.dtype);
  prefer_huge_pages(args.out, args.batch * args.vocab * item);
  const int threads_in_row = args.batch == 1 ? threads : 1;
  threads = threads_for(args.batch * (args.vocab + args.limit * args.hidden), threads);
  parallel_for(threads, args.batch, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> ids(args.k);
    std::vector<float> top_scores(args.k), values(args.k);
    int32_t count = 0;
    const HeadSlots slots{ids.data(), top_scores.data(), &count, values.data()};
    for (int64_t row = begin; row < end; ++row) {
      HeadArgs one_row = args;
      one_row.batch = 1;
      one_row.scores = static_cast<const char*>(args.scores) + row * args.row_stride * item;
      one_row.out = static_cast<char*>(args.out) + row * args.vocab * item;
      if (args.strengths) one_row.strengths += row;

      const float* table = row_table(args, row);
      if (table) select_candidates(kernels, selection(one_row, slots), threads_in_row);
      count = valued_slots(args, table, count);
      parallel_for(threads_for(count * args.hidden, threads_in_row), count, [&](int64_t first, int64_t last) {
        kernels.head_values(args, table, args.queries + row * args.hidden, ids.data() + first, last - first,
                            values.data() + first);
      });
      shift_logits(kernels, shifting(one_row, slots), threads_in_row);
    }
  });
}

}  // namespace steerx::cpu

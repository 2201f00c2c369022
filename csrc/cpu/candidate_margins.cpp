// margins[b, k, p] = dot(states[b, k], weight[p]) + bias[p] if k < counts[b] else 0
#include <algorithm>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {

void candidate_margins(const Kernels& kernels, const MarginsArgs& args, int threads) {
  const int64_t slots = args.batch * args.k;
  parallel_for(
      threads_for(slots * args.hidden * args.probes, threads), slots, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin / args.k; row * args.k < end; ++row) {
          const int64_t first = std::max(begin, row * args.k), last = std::min(end, (row + 1) * args.k);
          const int64_t count = args.counts ? args.counts[row] : args.k;
          const int64_t unused = std::clamp(row * args.k + count, first, last);
          kernels.dot_products(args, first, unused - first);
          std::fill(args.margins + unused * args.probes, args.margins + last * args.probes, 0.0f);
        }
      });
}

}  // namespace steerx::cpu
